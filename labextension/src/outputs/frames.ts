const MAX_HEIGHT = 5000;

/** Make a sealed frame as tall as its content. A height is all that is taken from it. */
export function growFrame(event: MessageEvent<{ pysbHeight?: unknown } | null>): void {
  const wanted = event.data?.pysbHeight;
  if (typeof wanted !== 'number') {
    return;
  }
  const outer = (event.source as Window | null)?.parent;
  for (const frame of document.querySelectorAll('iframe')) {
    const box = frame.parentElement;
    if (box && frame.contentWindow === outer && frame.title === 'Sealed output') {
      const missing = Math.min(wanted, MAX_HEIGHT) - frame.clientHeight;
      if (missing > 0 && frame.clientHeight > 0) {
        box.style.height = `${box.clientHeight + missing}px`;
      }
    }
  }
}
