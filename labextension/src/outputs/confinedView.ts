/**
 * A Vega view that loads nothing and cannot reach the page, whatever chart it is given.
 *
 * The host checks a chart before Vega-Lite compiles it. This works on what was compiled, so it does
 * not matter where Vega-Lite has pasted a string. Each value that an expression or a field reads
 * must be data, and each value that the browser would interpret is checked as it is handed over.
 */
import type * as Vega from 'vega';

type Fields = Record<string, unknown>;
interface Expression {
  ast: Fields;
}
interface Encoder {
  channels: Record<string, Expression>;
}
interface Context {
  functions: Fields;
}
type Interpreter = Record<
  'operator' | 'parameter' | 'event' | 'handler',
  (context: Context, expression: Expression) => unknown
> & { encode: (context: Context, encoder: Encoder) => unknown };

const WORD = /^[\w #-]*$/;
const COLOUR = /^\s*(?:rgba?|hsla?|hwb|(?:ok)?(?:lab|lch)|color)\([\w\s.,%/+-]*\)\s*$/i;
// They read or write members by name, which would pass by `asData`.
const REFUSED_FUNCTIONS = ['encode', 'pluck', 'setdata'];
// Vega takes an item's `image` as already loaded, and does not ask the loader.
const REFUSED_CHANNELS = ['href', 'image', 'url'];
const CHANNEL_CHECKS = new Map([
  ['fill', 'asPaint'],
  ['stroke', 'asPaint'],
  ['cursor', 'asWord']
]);
const SELECTION_KEYS = ['_vgsid_', 'fields', 'unit', 'values'];
const BINDING_KEYS = 'debounce input labels max min name options placeholder signal step'.split(
  ' '
);
const INPUTS = 'checkbox color date month number radio range search select text time week'.split(
  ' '
);

export const NO_LOADER = { load: noLoad, sanitize: noLoad, http: noLoad, file: noLoad };

export function confinedView(vega: typeof Vega): typeof Vega.View {
  return class extends vega.View {
    /** `runtime` must have been parsed with `ast`, and `options.expr` is Vega's interpreter. */
    constructor(runtime: Vega.Runtime, options: Vega.ViewOptions = {}) {
      checkSignals(runtime as unknown as Record<string, Fields[] | undefined>);
      const expr = confine(options.expr as Interpreter, vega);
      super(runtime, { ...options, expr, loader: NO_LOADER });
    }

    // In full screen, it becomes the whole of a CSS `background`.
    override background(colour: string): this;
    override background(): string;
    override background(...colour: [string?]): unknown {
      return colour.length ? super.background(colour[0] as string) : asColour(super.background());
    }

    override tooltip(show?: Vega.TooltipHandler): this {
      if (!show) {
        // Vega reads the handler so, though its types leave that out.
        return (super.tooltip as () => this).call(this);
      }
      return super.tooltip((handler, event, item, value: unknown) => {
        const isTable = typeof value === 'object' && value !== null && !Array.isArray(value);
        show(handler, event, item, isTable ? { ...value, image: undefined } : value);
      });
    }
  };
}

function checkSignals({ operators = [], bindings = [] }: Record<string, Fields[] | undefined>) {
  if (operators.some(operator => String(operator.signal) === 'cursor')) {
    refuse('set the cursor by a parameter');
  }
  for (const binding of bindings) {
    // Vega gives the input element every key as an attribute.
    const isPlain = Object.keys(binding).every(key => BINDING_KEYS.includes(key));
    if (!isPlain || !INPUTS.includes((binding.input ?? 'text') as string)) {
      refuse('bind a parameter to more than a plain input');
    }
  }
}

function confine(interpreter: Interpreter, vega: typeof Vega) {
  const { GroupItem } = vega as unknown as Fields; // The scene's root. Other items are plain objects.
  const kinds = new Set<unknown>([Object, Array, Date, RegExp, GroupItem]);

  /** No function, no prototype, and nothing of the page or of Vega's own workings. */
  function asData(value: unknown): unknown {
    if (typeof value !== 'object' || value === null) {
      return typeof value === 'function' ? undefined : value;
    }
    const isColour = typeof (value as Fields).formatHex === 'function';
    const isData = kinds.has(value.constructor) || value instanceof Set || isColour;
    return isData && !Object.hasOwn(value, 'constructor') ? value : undefined;
  }

  function within({ functions }: Context): Context {
    // Selections need it. A transform writes to the rows of a table, so none may be in the scene.
    const modify = (table: unknown, ...rows: unknown[]) => {
      const isRow = (row: unknown) =>
        Object.keys(row ?? {}).every(key => SELECTION_KEYS.includes(key));
      if (rows.length > 3 || !rows.flat().every(isRow)) {
        refuse('change more than its selections');
      }
      return (functions.modify as (...all: unknown[]) => unknown)(table, ...rows);
    };
    const own = { asData, asPaint, asWord, modify };
    return { functions: Object.assign(Object.create(functions) as Fields, own) };
  }

  const checking = (kind: Exclude<keyof Interpreter, 'encode'>) => {
    return (context: Context, { ast }: Expression) =>
      interpreter[kind](within(context), { ast: checked(ast) as Fields });
  };
  return {
    operator: checking('operator'),
    parameter: checking('parameter'),
    event: checking('event'),
    handler: checking('handler'),
    encode: (context: Context, encoder: Encoder) =>
      interpreter.encode(within(context), { ...encoder, channels: checkedChannels(encoder) }),
    // How transforms and scales read a field.
    codegen: {
      get: (path: string[]) => (row: unknown) =>
        path.reduce((value, name) => asData((value as Fields)[name]), row)
    }
  };
}

function checkedChannels({ channels }: Encoder): Encoder['channels'] {
  const entries = Object.entries(channels).map(([name, { ast }]): [string, Expression] => {
    if (REFUSED_CHANNELS.includes(name)) {
      refuse('have an image or a link');
    }
    return [name, { ast: call(CHANNEL_CHECKS.get(name) ?? 'asData', checked(ast)) }];
  });
  return Object.fromEntries(entries);
}

/** A copy of a syntax tree in which each member, and each call's result, goes through `asData`. */
function checked(tree: unknown): unknown {
  if (Array.isArray(tree)) {
    return tree.map(checked);
  }
  const node = tree as Fields | null;
  if (!node?.type || node.type === 'Literal') {
    return tree;
  }
  const copy = Object.fromEntries(Object.entries(node).map(([key, part]) => [key, checked(part)]));
  if (node.type === 'CallExpression') {
    const { name } = node.callee as { name: string };
    if (REFUSED_FUNCTIONS.includes(name)) {
      refuse(`call ${name}()`);
    }
    return call('asData', copy);
  }
  return node.type === 'MemberExpression' ? call('asData', copy) : copy;
}

function call(name: string, argument: unknown): Fields {
  return { type: 'CallExpression', callee: { name }, arguments: [argument] };
}

/** Vega writes a gradient into the picture itself, and its stops take only colours. */
function asPaint(value: unknown): unknown {
  const { gradient, id = '' } = (value ?? {}) as Fields;
  return gradient && asWord(id) !== null && !Array.isArray(value) ? value : asColour(value);
}

function asColour(value: unknown): unknown {
  if (value === undefined || value === null) {
    return value;
  }
  const text = (value as { toString(): string }).toString();
  return WORD.test(text) || COLOUR.test(text) ? text : null;
}

function asWord(value: unknown): unknown {
  return typeof value === 'string' && WORD.test(value) ? value : null;
}

function refuse(action: string): never {
  throw new Error(`A chart from the sandbox may not ${action}. It needs outputs: trusted.`);
}

function noLoad(): Promise<never> {
  return Promise.reject(new Error('This chart may load nothing.'));
}
