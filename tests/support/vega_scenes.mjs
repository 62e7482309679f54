// Reads charts as JSON on stdin, and prints what each of them would hand to a browser.
// With the argument `confined`, they are drawn by the extension's view.
import { readFileSync } from 'node:fs';

import * as vega from 'vega';
import { expressionInterpreter } from 'vega-interpreter';
import { compile } from 'vega-lite';

const SOURCE = new URL('../../labextension/src/outputs/confinedView.ts', import.meta.url);
const STRING = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/gs;
const LOADS = /url\(|image-set\(|\\/i;
const quiet = vega.logger(vega.None);

async function confined() {
  const { default: ts } = await import('typescript');
  const code = ts.transpile(readFileSync(SOURCE, 'utf8'), { target: 'ES2022', module: 'ES2022' });
  return (await import(`data:text/javascript,${encodeURIComponent(code)}`)).confinedView(vega);
}

// Stands for the page's window, which events and the scene's elements lead to.
class Page {
  secret = 'of the page';
}

function* itemsOf(mark) {
  for (const item of mark.items ?? []) {
    yield item;
    for (const inner of item.items ?? []) yield* itemsOf(inner);
  }
}

const onWindow = new Map();
globalThis.window = {
  addEventListener: (type, handler) => onWindow.set(handler, type),
  removeEventListener: (_type, handler) => onWindow.delete(handler)
};

/** Points at an item, drags across it, turns the wheel and clicks. */
async function gesture(view, item) {
  const canvas = { getBoundingClientRect: () => ({ left: 0, top: 0 }) };
  const nothing = () => {};
  const idle = { dirty: nothing, renderAsync: nothing, resize: nothing, background: nothing };
  view._renderer = { ...idle, canvas: () => canvas };
  const types = ['pointerover', 'pointerdown', 'pointermove', 'pointerup', 'wheel', 'click'];
  for (const [step, type] of types.entries()) {
    const at = { clientX: 200 + 30 * step, clientY: 20, deltaY: 99, deltaMode: 0 };
    const event = { type, ...at, view: new Page(), preventDefault: nothing };
    const handlers = view._handler.handlers().map(each => [each.handler, each.type]);
    for (const [handler] of [...handlers, ...onWindow].filter(each => each[1] === type)) {
      handler(event, item);
      await view.runAsync();
    }
  }
  await view.runAsync();
}

async function draw(View, chart, found) {
  const runtime = vega.parse(compile(chart, { logger: quiet }).spec, {}, { ast: true });
  const note = address => (found.addresses.push(address), Promise.reject(new Error('not loaded')));
  const loader = { load: note, sanitize: note };
  const view = new View(runtime, { expr: expressionInterpreter, loader, logger: quiet });
  view.tooltip((_handler, _event, _item, value) => value?.image && found.addresses.push('tooltip'));
  await view.runAsync();
  const items = () => [...itemsOf(view.scenegraph().root)];
  if (chart.usermeta?.used) {
    const first = role => items().find(item => item.mark.name?.endsWith(role));
    await gesture(view, first('voronoi') ?? first('marks'));
  }
  for (const item of items()) {
    view._tooltip(null, null, item, item.tooltip);
    found.addresses.push(...[item.url, item.href, item.image?.src].filter(Boolean));
  }
  const styles = items().flatMap(item => [item.fill, item.stroke, item.cursor]);
  styles.push(view.background(), view.signal('cursor'));
  found.addresses.push(...styles.map(String).filter(style => LOADS.test(style)));
  found.addresses.push(...(runtime.bindings ?? []).map(binding => binding.src).filter(Boolean));
  if (chart.usermeta?.used) {
    vega.resetSVGDefIds();
    found.picture = await view.toSVG();
    const stores = Object.keys(view._runtime.data).filter(name => name.endsWith('_store'));
    found.selected = stores.flatMap(name => view.data(name).map(row => row.values ?? 'an id'));
  }
  found.drawn = true;
  view.finalize();
}

const View = process.argv[2] === 'confined' ? await confined() : vega.View;
const results = [];
for (const chart of JSON.parse(readFileSync(0, 'utf8'))) {
  const found = { addresses: [], code: [], drawn: false };
  try {
    await draw(View, chart, found);
  } catch (error) {
    found.error = error.message;
    // Vega has no function called `probe`, so a probe that has become code is an error.
    const [, source = ''] =
      /^(?:Expression parse error|Unrecognized \w+(?: name)?): (.*)/s.exec(error.message) ?? [];
    const code = source.replace(STRING, source.startsWith('"probe') ? '$&' : '');
    found.code = code.match(/probe\d+/g) ?? [];
  }
  results.push(found);
}
console.log(JSON.stringify(results));
