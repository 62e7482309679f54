import * as React from 'react';

// What draws as nothing, as a plain space, or by moving other text; and spaces at either end.
const HIDDEN = /((?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]|^ | $)/u;

function codePoint(character: string): string {
  const digits = (character.codePointAt(0) ?? 0).toString(16).toUpperCase();
  return `U+${digits.padStart(4, '0')}`;
}

/** For labels and tooltips, which take no markup. */
export function visibleString(text: string): string {
  return text
    .split(HIDDEN)
    .map((part, index) => (index % 2 ? `[${codePoint(part)}]` : part))
    .join('');
}

/** Text that cell code or a file chose, with each hidden character spelled out. */
export function Visible({
  text,
  indented
}: {
  text: string;
  indented?: boolean;
}): React.JSX.Element {
  const indent = indented ? (/^ */.exec(text)?.[0] ?? '') : '';
  const parts = text
    .slice(indent.length)
    .split(HIDDEN)
    .map((part, index) =>
      index % 2 ? (
        <span key={index} className="pysb-hidden" title="A character that would not show">
          {codePoint(part)}
        </span>
      ) : (
        part
      )
    );
  return (
    <bdi>
      {indent}
      {parts}
    </bdi>
  );
}

/** A rule, path or host: drawn strictly left to right, in the order it is stored. */
export function Literal({ text }: { text: string }): React.JSX.Element {
  return (
    <code className="pysb-literal">
      <Visible text={text} />
    </code>
  );
}

/** Text of several lines, such as a diff. */
export function Lines({ text, diff }: { text: string; diff?: boolean }): React.JSX.Element {
  const change = (line: string) => /^(?:[+-](?![+-]{2} )|@)/.exec(line)?.[0];
  return (
    <div className="pysb-lines pysb-literal">
      {text
        .trimEnd()
        .split(/\r?\n/)
        .map((line, index) => (
          <div key={index} data-change={diff ? change(line) : undefined}>
            <Visible text={line} indented />
          </div>
        ))}
    </div>
  );
}

export function counted(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? '' : 's'}`;
}

export function baseName(path: string): string {
  return path.slice(path.lastIndexOf('/') + 1);
}
