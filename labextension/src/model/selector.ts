/** Reads and writes a cell's first line, `%%sandbox NAME [in=a,b] [out=c] [timeout=30s] [memory=2GB]`. */

const SELECTOR = /^\s*%%sandbox(?!\S)([^\r\n#]*)(#[^\r\n]*)?(\r\n?|\n)?/;

export const LIMITS = ['timeout', 'memory'] as const;
export type Limit = (typeof LIMITS)[number];

export interface Selector {
  /** Null for the default profile. */
  name: string | null;
  /** The other words, such as `in=a,b`. */
  options: string[];
}

export interface Edit {
  start: number;
  end: number;
  text: string;
}

export function readSelector(source: string): Selector {
  const line = SELECTOR.exec(source)?.[1] ?? '';
  const options =
    line
      .split(',')
      .map(part => part.trim())
      .join(',')
      .match(/\S+/g) ?? [];
  const [first = '=', ...rest] = options;
  return first.includes('=') ? { name: null, options } : { name: first, options: rest };
}

export function limitOf({ options }: Selector, limit: Limit): string | null {
  return options.find(word => word.startsWith(`${limit}=`))?.slice(limit.length + 1) ?? null;
}

export function withLimit(
  { name, options }: Selector,
  limit: Limit,
  value: string | null
): Selector {
  const others = options.filter(word => !word.startsWith(`${limit}=`));
  return { name, options: value === null ? others : [...others, `${limit}=${value}`] };
}

/** Names come from a file that may be untrusted: one with a line break would write code. */
export function fitsSelector(name: string): boolean {
  return /^[^\s\p{C}#=]+$/u.test(name);
}

/** The edit that writes this line, or removes it if there is nothing to say. */
export function selectorEdit(source: string, { name, options }: Selector, usual: string): Edit {
  const [line = '', , comment, ending = '\n'] = SELECTOR.exec(source) ?? [];
  // `in=` and `out=` need a name, so they keep the line alive under that of the default profile.
  const crosses = options.some(word => /^(in|out)=/.test(word)) && fitsSelector(usual);
  const words = [name ?? (crosses ? usual : ''), ...options].filter(Boolean);
  const text = ['%%sandbox', ...words, ...(comment ? [comment] : [])].join(' ') + ending;
  return { start: 0, end: line.length, text: words.length ? text : '' };
}
