/** Reads and writes a cell's first line, `%%sandbox NAME [in=a,b] [out=c]`. */

const SELECTOR = /^\s*%%sandbox(?!\S)[^\S\r\n]*([^\s#]*)([^\r\n]*)(\r\n?|\n)?/;

export interface Edit {
  start: number;
  end: number;
  text: string;
}

export function selectedProfile(source: string): string | null {
  return SELECTOR.exec(source)?.[1] ?? null;
}

/** Names come from a file that may be untrusted: one with a line break would write code. */
export function fitsSelector(name: string): boolean {
  return /^[^\s\p{C}#=]+$/u.test(name);
}

/** The edit that selects a profile, or the default for null. `in=` and `out=` are kept. */
export function selectorEdit(source: string, name: string | null): Edit {
  const [line = '', , options = '', ending = '\n'] = SELECTOR.exec(source) ?? [];
  const text = name === null ? '' : `%%sandbox ${name}${options}${ending}`;
  return { start: 0, end: line.length, text };
}
