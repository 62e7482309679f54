// The bundler lists only some of the packages that it copies into the extension. Vega's licences,
// and those of its dependencies, ask that their notices go with every copy.
import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

const LIST = 'labextension/build/prebuilt/static/third-party-licenses.json';

const read = path => readFileSync(path, 'utf8');
const shared = Object.entries(JSON.parse(read('package.json')).jupyterlab.sharedPackages);
const query = shared.filter(([, isShared]) => !isShared).map(([name]) => `#${name}, #${name} *`);
const bundled = JSON.parse(execFileSync('npm', ['query', query.join(', ')], { encoding: 'utf8' }));

const notices = bundled.map(({ name, version, license, path }) => {
  const file = readdirSync(path).find(each => /^licen[cs]e/i.test(each));
  if (!file) {
    throw new Error(`${name} has no licence file to ship with the extension`);
  }
  return { name, versionInfo: version, licenseId: license, extractedText: read(join(path, file)) };
});
const all = [...JSON.parse(read(LIST)).packages, ...notices];
const packages = [...new Map(all.map(each => [`${each.name}@${each.versionInfo}`, each])).values()];
writeFileSync(LIST, JSON.stringify({ packages }, null, 2));
