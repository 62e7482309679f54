import * as React from 'react';

import { LogEntry } from '../model/protocol';
import { SandboxedTab } from '../model/tab';
import { reasonOf } from './controls';
import { Literal, Visible } from './text';

const TYPING_PAUSE_MILLISECONDS = 150;
const SUBJECTS = ['rule', 'rules', 'target', 'file'];
const WITH_DATE = { dateStyle: 'medium', timeStyle: 'short' } as const;

/** The decision log, newest first. The kernel does the filtering, over the whole log. */
export function Log({ tab }: { tab: SandboxedTab }): React.JSX.Element {
  const { sandbox } = tab;
  const limit = tab.settings.values.logEntries;
  const [filter, setFilter] = React.useState('');
  const [entries, setEntries] = React.useState<LogEntry[] | string>('Reading the log…');
  React.useEffect(() => {
    let wanted = true;
    const show = (result: LogEntry[] | string) => wanted && setEntries(result);
    const timer = setTimeout(() => {
      sandbox.request('log', { filter, limit }).then(
        answer => show(answer.entries.length ? answer.entries : 'No entries.'),
        (error: unknown) => show(reasonOf(error))
      );
    }, TYPING_PAUSE_MILLISECONDS);
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [sandbox, sandbox.description, filter, limit]);
  return (
    <>
      <input
        type="search"
        className="pysb-field"
        placeholder="Filter the log"
        aria-label="Filter the log"
        maxLength={200}
        value={filter}
        onChange={event => setFilter(event.target.value)}
      />
      {typeof entries === 'string' ? (
        <p className="pysb-note">
          <Visible text={entries} />
        </p>
      ) : (
        <ul className="pysb-list pysb-log">
          {entries.map((entry, index) => (
            <Entry key={index} entry={entry} />
          ))}
        </ul>
      )}
    </>
  );
}

function Entry({ entry }: { entry: LogEntry }): React.JSX.Element {
  const text = (fields: string[]) =>
    fields.map(field => [entry[field] ?? []].flat().map(String).join(', ')).filter(Boolean);
  const time = new Date(entry.time);
  const isToday = time.toDateString() === new Date().toDateString();
  const [subject] = text(entry.action ? ['target', ...SUBJECTS] : SUBJECTS);
  return (
    <li>
      <div className="pysb-heading">
        <span>
          <strong>
            <Visible text={entry.event} />
          </strong>{' '}
          <Visible text={text(['action', 'scope', 'profile']).join(' · ')} />
          {typeof entry.active === 'boolean' && (entry.active ? 'started' : 'stopped')}
        </span>
        <span className="pysb-note" title={time.toLocaleString()}>
          {isToday ? time.toLocaleTimeString() : time.toLocaleString([], WITH_DATE)}
        </span>
      </div>
      {subject && <Literal text={subject} />}
    </li>
  );
}
