const NOTICE_MILLISECONDS = 2000;

/** The copy buttons of scikit-learn's diagrams, whose own script the host leaves out. */
export function copyFromDiagram(event: MouseEvent): void {
  const { target } = event;
  const button =
    target instanceof Element && target.closest<HTMLElement>('pysb-box .copy-paste-icon');
  const text = button && (featureNames(button) ?? parameterName(button));
  if (!button || !text) {
    return;
  }
  event.preventDefault();
  const tell = (news: string) => {
    button.textContent = news;
    setTimeout(() => (button.textContent = ''), NOTICE_MILLISECONDS);
  };
  navigator.clipboard.writeText(text).then(
    () => tell('✔'),
    () => tell('✘')
  );
}

// The output chooses the text, so it is only ever a name or a list of strings, never code to paste.

function featureNames(button: HTMLElement): string | undefined {
  const rows = button.closest('.features')?.querySelectorAll('tbody tr');
  const names = rows && [...rows].map(row => `    ${JSON.stringify(row.textContent.trim())},\n`);
  return names && `[\n${names.join('')}]`;
}

function parameterName(button: HTMLElement): string | undefined {
  const prefix = button.closest<HTMLElement>('.sk-toggleable__content')?.dataset.paramPrefix ?? '';
  const name = button.parentElement?.nextElementSibling?.textContent.trim().split(/\s/)[0];
  return /^[\w-]+$/.exec(`${prefix}${name ?? ''}`)?.[0];
}
