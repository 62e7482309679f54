import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Description, Grant } from '../model/protocol';
import { Sandbox } from '../model/sandbox';
import { SandboxedTab } from '../model/tab';
import { Action, Shield, givesFocusBack, useArmed, useAttempt, useSignal } from './controls';
import { Restart } from './restart';
import { Lines, Literal, Visible, baseName, counted } from './text';
import { GrantView, reviewTrust } from './trust';

/** The rest of a tab's height is for its cells. */
const MAX_SHARE_OF_TAB = 0.35;
/** More would crowd out the notebook, so Trust then leads to the whole list first. */
const MAX_RULES_SHOWN = 10;
const MAX_RISKY_SHOWN = 3;
const MAX_RULE_LENGTH = 240;

export function addBanner(tab: SandboxedTab, openPanel: () => void): void {
  const { contentHeader, node } = tab.widget;
  const banner = ReactWidget.create(<Banner tab={tab} openPanel={openPanel} />);
  banner.addClass('pysb-BannerHolder');
  contentHeader.addWidget(banner);
  // The header's layout knows nothing of text: it goes by its children's minimum heights.
  const observer = new ResizeObserver(() => {
    banner.node.style.setProperty('--pysb-room', `${node.clientHeight * MAX_SHARE_OF_TAB}px`);
    const height = `${banner.node.firstElementChild?.clientHeight ?? 0}px`;
    if (banner.node.style.minHeight !== height) {
      banner.node.style.minHeight = height;
      contentHeader.fit();
    }
  });
  const watch = () =>
    banner.node.firstElementChild && observer.observe(banner.node.firstElementChild);
  observer.observe(node);
  new MutationObserver(watch).observe(banner.node, { childList: true });
  banner.disposed.connect(() => observer.disconnect());
}

/** Above the cells: why none can run, a file that waits for trust, or learning in progress. */
function Banner({ tab, openPanel }: { tab: SandboxedTab; openPanel: () => void }) {
  const { sandbox } = tab;
  useSignal(sandbox.changed);
  const [dismissed, setDismissed] = React.useState('');
  const { problem, file, untrusted, learning, needs_restart: restart } = sandbox.description ?? {};
  return (
    <div className="pysb-banners" {...givesFocusBack(tab)}>
      {problem && (
        <div className="pysb-banner" data-kind="problem" role="alert">
          <Head actions={<Action label="Check again" onClick={() => sandbox.refresh()} />}>
            <strong>No cell can run until the profile is fixed.</strong>
          </Head>
          <div className="pysb-banner-body">
            <Lines text={problem} />
          </div>
        </div>
      )}
      {restart && (
        <div className="pysb-banner" data-kind="problem" role="alert">
          <Head actions={<Restart tab={tab} />}>
            <Visible text={restart} />
          </Head>
        </div>
      )}
      {file && untrusted && untrusted.digest !== dismissed && (
        <Trust {...{ sandbox, file, untrusted }} dismiss={() => setDismissed(untrusted.digest)} />
      )}
      {learning && <Learning sandbox={sandbox} openPanel={openPanel} />}
    </div>
  );
}

function Head(props: { actions: React.ReactNode; children: React.ReactNode }): React.JSX.Element {
  return (
    <div className="pysb-banner-head">
      <p className="pysb-title">
        <Shield />
        {props.children}
      </p>
      <div className="pysb-actions">{props.actions}</div>
    </div>
  );
}

function Trust(props: {
  sandbox: Sandbox;
  file: string;
  untrusted: NonNullable<Description['untrusted']>;
  dismiss: () => void;
}): React.JSX.Element {
  const { sandbox, file, dismiss } = props;
  const { digest, review, changes } = props.untrusted;
  const attempt = useAttempt();
  const disabled = !useArmed(digest) || attempt.busy;
  const [body, isClipped] = useClipped(digest);
  const rules = changes ?? review;
  const risky = rules.filter(rule => rule.risk !== 'low');
  const shown = risky.length ? risky.slice(0, MAX_RISKY_SHOWN) : rules.slice(0, MAX_RULES_SHOWN);
  const rest = rules.slice(shown.length);
  const restHigh = rest.filter(rule => rule.risk === 'high').length;
  // One click trusts only what is all of low risk, and all in view.
  const isWhole = !rest.length && !isClipped && shown.every(grant => shortened(grant) === grant);
  const atOnce = !risky.length && isWhole;
  const trust = () => (atOnce ? sandbox.request('trust', { digest }) : reviewTrust(sandbox));
  const actions = (
    <>
      <Action
        label={atOnce ? 'Trust' : 'Review and trust…'}
        primary
        disabled={disabled}
        onClick={() => attempt.start(trust)}
      />
      <Action label="Not now" onClick={dismiss} />
    </>
  );
  return (
    <div className="pysb-banner" data-kind="trust" role="region" aria-label="Untrusted profile">
      <Head actions={actions}>
        <strong>
          <Literal text={baseName(file)} />{' '}
          {changes ? 'has changed since you trusted it.' : 'is not trusted.'}
        </strong>
      </Head>
      {attempt.failure}
      <div className="pysb-banner-body" ref={body}>
        <p>
          Until you trust it, it can only narrow the sandbox.{' '}
          {!changes
            ? 'Trusting it would grant:'
            : changes.length
              ? 'The difference:'
              : 'Its rules are the same.'}
        </p>
        <ul data-risky={risky.length > 0}>
          {shown.map((grant, index) => (
            <li key={index}>
              <GrantView grant={shortened(grant)} />
            </li>
          ))}
        </ul>
        {rest.length > 0 && (
          <p>
            and {counted(rest.length, 'more rule')}
            {restHigh > 0 && `, ${restHigh} of high risk`}.
          </p>
        )}
      </div>
    </div>
  );
}

/** Whether some of an element's content is scrolled out of view. */
function useClipped(content: string): [React.RefObject<HTMLDivElement>, boolean] {
  const element = React.useRef<HTMLDivElement>(null);
  const [isClipped, setClipped] = React.useState(false);
  React.useEffect(() => {
    const node = element.current;
    if (!node) {
      return;
    }
    const observer = new ResizeObserver(() =>
      setClipped(node.scrollHeight > node.clientHeight + 1)
    );
    observer.observe(node);
    return () => observer.disconnect();
  }, [content]);
  return [element, isClipped];
}

/** The grant itself, if it fits the banner. */
function shortened(grant: Grant): Grant {
  const { rule, profiles } = grant;
  if (rule.length + profiles.join(', ').length <= MAX_RULE_LENGTH) {
    return grant;
  }
  const cut = rule.length > MAX_RULE_LENGTH ? `${rule.slice(0, MAX_RULE_LENGTH)}…` : rule;
  return { ...grant, rule: cut, profiles: [] };
}

function Learning(props: { sandbox: Sandbox; openPanel: () => void }): React.JSX.Element {
  const { sandbox, openPanel } = props;
  const attempt = useAttempt();
  const rules = sandbox.description?.proposals.flatMap(proposal => proposal.rules) ?? [];
  const stop = () => sandbox.request('learn', { on: false }).then(openPanel);
  return (
    <div className="pysb-banner" data-kind="learning" role="status">
      <Head
        actions={<Action label="Stop and review" primary onClick={() => attempt.start(stop)} />}
      >
        <strong>Learning.</strong> Cells get what they ask for. {counted(rules.length, 'rule')}{' '}
        proposed so far.
      </Head>
      {attempt.failure}
    </div>
  );
}
