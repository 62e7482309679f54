import { Cell } from '@jupyterlab/cells';
import * as React from 'react';

import { Denial, Scope } from '../model/protocol';
import { isAcceptable, isForOneCall } from '../model/sandbox';
import { Answer, SandboxedTab } from '../model/tab';
import { Action, Attempt, Check, useArmed, useSignal } from './controls';
import { reviewDenials } from './dialogs';
import { counted, visibleString } from './text';
import { SCOPES, SCOPE_ORDER, SHOW_ONCE } from './wording';

interface Props {
  tab: SandboxedTab;
  cell: Cell | undefined;
  /** All that the card shows. */
  denials: Denial[];
  /** Those of them that can be accepted, each with the choice that is ticked. */
  answers: Answer[];
  attempt: Attempt;
}

/** A card's buttons. The first is the one that a person most likely wants, or else the harmless one. */
export function CardActions(props: Props): React.JSX.Element {
  const { tab, cell, denials, answers, attempt } = props;
  // A click counts only for what has stood still under the pointer for a moment.
  const shown = JSON.stringify([denials.map(({ id, status }) => [id, status]), tab.reveals]);
  const disabled = !useArmed(shown) || attempt.busy;
  const held = denials.filter(denial => denial.status === 'held');
  const refusal = denials.map(({ choices }) => choices[0]).find(one => one?.rules.length === 0);
  const isRisky = answers.some(({ denial, choice }) => denial.choices[choice]?.risk === 'high');
  const refuse = held.length > 0 && (
    <Action
      label={visibleString(refusal?.label ?? 'Refuse')}
      title="Allow nothing. The cell gets an error where it stands."
      primary={!!refusal}
      disabled={disabled}
      onClick={() => attempt.start(() => tab.refuse(held.map(denial => denial.id)))}
    />
  );
  const { offered, granted } = offers(denials, answers);
  const isKept = denials.every(denial => denial.display === 'kept');
  return (
    <div className="pysb-actions">
      {refusal && refuse}
      {offered.map((scope, index) => {
        const { label, hint } = isKept && scope === 'once' ? SHOW_ONCE : SCOPES[scope];
        return (
          <Action
            key={scope}
            label={label}
            title={hint}
            primary={index === 0 && !refusal && !isRisky}
            disabled={disabled}
            onClick={() => attempt.start(() => tab.allow(granted, scope, cell))}
          />
        );
      })}
      {!refusal && refuse}
      {cell && !held.length && <AfterTheRun {...props} cell={cell} disabled={disabled} />}
    </div>
  );
}

function offers(denials: Denial[], answers: Answer[]): { offered: Scope[]; granted: Answer[] } {
  const [denial] = denials;
  if (denial?.display === 'kept') {
    return answers.length
      ? { offered: ['once', 'session', 'saved'], granted: answers }
      : { offered: denial.status === 'allowed' ? ['once'] : [], granted: [{ denial, choice: 0 }] };
  }
  if (answers.length && answers.every(answer => isForOneCall(answer.denial))) {
    return { offered: ['once'], granted: answers };
  }
  const scopes = SCOPE_ORDER.filter(scope => scope !== 'once' || denial?.display !== 'gone');
  return { offered: answers.length ? scopes : [], granted: answers };
}

/** For a call that has failed: the cell's other denials, and running it again. */
function AfterTheRun(props: Props & { cell: Cell; disabled: boolean }): React.JSX.Element {
  const { tab, cell, denials, answers, attempt, disabled } = props;
  const { sandbox, settings, runs } = tab;
  const [model] = React.useState(cell.model); // A disposed cell forgets its model.
  useSignal(model.contentChanged);
  if (model.isDisposed) {
    return <></>;
  }
  const open = tab
    .denialIds(cell)
    .map(id => sandbox.denial(id))
    .filter(isAcceptable)
    .filter(each => !each.notice);
  const isLastOfSeveral = open.length > answers.length && open.at(-1)?.card === denials[0]?.card;
  const again = tab.toRunAgain(cell, denials);
  const rest = again.length > 1 ? `, with the next ${counted(again.length - 1, 'cell')}` : '';
  const needsRun = (denial: Denial) =>
    ['accepted', 'allowed'].includes(denial.status) &&
    !denial.continued &&
    !['kept', 'shown'].includes(denial.display ?? '');
  return (
    <>
      {isLastOfSeveral && (
        <Action
          label={`Allow all ${open.length}…`}
          title="Review and accept all of this cell's rules together"
          disabled={disabled}
          onClick={() =>
            attempt.start(() =>
              reviewDenials(
                tab,
                cell,
                open.map(each => each.id)
              )
            )
          }
        />
      )}
      {answers.length > 0 && again.length > 0 && (
        <Check checked={settings.values.runAgain} onChange={on => settings.setRunAgain(on)}>
          Then run again{rest}
        </Check>
      )}
      {tab.run && !runs.isRunning(model.id) && denials.every(needsRun) && (
        <Action
          label={`Run again${rest}`}
          primary={!open.length && again.length > 0}
          disabled={disabled}
          onClick={() => tab.run?.(again.length ? again : [cell])}
        />
      )}
    </>
  );
}
