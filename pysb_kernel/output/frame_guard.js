// Runs first in a sealed frame, then writes the output's markup. The content policy does not
// govern WebRTC or the connections that a link element opens ahead of time. So this removes WebRTC,
// and stops script from making a link, or a new document in which WebRTC would be back.
// It holds what it needs in constants, since the output's script can redefine any global.
function (markup) {
  'use strict';
  const { apply } = Reflect;
  const { exec } = RegExp.prototype;
  const matches = (pattern, text) => apply(exec, pattern, [text]) !== null;
  const names = 'link|i?frame|fencedframe|object|embed|meta';
  const element = new RegExp(`(^|:)(${names})$`, 'i');
  const tag = new RegExp(`<([^\\s<>/]*:)?(${names})(?=[\\s/>])|<!ENTITY`, 'i');
  const unfinishedTag = /<[a-z]*$/i;
  const writing = /^Document write/;
  const navigating = /^Location/;

  let told = false;
  const tell = what => {
    if (told) return;
    told = true;
    const note = document.createElement('p');
    note.textContent = `This output is sealed, so it cannot use ${what}. To allow it, set outputs: trusted.`;
    note.style.cssText = 'margin: 0; padding: 4px 8px; background: #fff3cd; color: #533f03';
    document.documentElement.prepend(note);
  };
  const refuse = what => {
    tell(what);
    throw new TypeError(`a sealed output cannot use ${what}`);
  };
  addEventListener('securitypolicyviolation', event => tell(event.blockedURI.slice(0, 100)));

  // Every string on its way to an HTML parser passes through this policy.
  if (!window.trustedTypes) refuse('script in this browser');
  trustedTypes.createPolicy('default', {
    createHTML: (text, type, sink) =>
      matches(tag, text) || (matches(writing, sink) && matches(unfinishedTag, text))
        ? refuse('links or frames')
        : text,
    createScript: (text, type, sink) => (matches(navigating, sink) ? refuse('navigation') : text),
    createScriptURL: text => text
  });
  // A library's own policy yields plain strings, which then meet the one above.
  TrustedTypePolicyFactory.prototype.createPolicy = (name, rules) => ({ name, ...rules });

  const checkName = (owner, method, position) => {
    const original = owner[method];
    owner[method] = function (...given) {
      if (given.length > position && given[position] !== null) {
        given[position] = `${given[position]}`;
        if (matches(element, given[position])) refuse('links or frames');
      }
      return apply(original, this, given);
    };
  };
  checkName(Document.prototype, 'createElement', 0);
  checkName(Document.prototype, 'createElementNS', 1);
  checkName(DOMImplementation.prototype, 'createDocument', 1);
  const { define } = CustomElementRegistry.prototype;
  CustomElementRegistry.prototype.define = function (name, type) {
    return apply(define, this, [name, type]);
  };

  // Parsers that the policy above is not known to see.
  const seen = /^(innerHTML|outerHTML|insertAdjacentHTML|getHTML)$/;
  for (const owner of [Element.prototype, ShadowRoot.prototype, Document.prototype, Document]) {
    for (const name of Object.getOwnPropertyNames(owner)) {
      if (name.includes('HTML') && !seen.test(name)) delete owner[name];
    }
  }
  for (const name of Object.getOwnPropertyNames(window)) {
    if (/^(webkit|moz)?RTC|^XSLT/.test(name)) delete window[name];
  }

  // Content that follows the frame's height, as `100vh` does, must not ask for more without end.
  const page = document.documentElement;
  const excess = () => page.scrollHeight - innerHeight;
  let known = 0;
  let grown = false;
  addEventListener('resize', () => (known = grown ? excess() : 0));
  new ResizeObserver(() => {
    if (excess() <= 0 || excess() === known) return;
    grown = true;
    top.postMessage({ pysbHeight: page.scrollHeight }, '*');
  }).observe(page);

  document.write(markup.replace(new RegExp(tag, 'gi'), found => `<x-${found.replace(/\W/g, '')}`) + '\n');
}
