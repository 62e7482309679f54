/**
 * A browser looks up the host of a link that the pointer passes over. An output can put data in
 * that name, even in plain text, which JupyterLab links. So the page asks for no such lookups.
 */
export function stopNamePrefetch(): void {
  const meta = document.createElement('meta');
  meta.httpEquiv = 'x-dns-prefetch-control';
  meta.content = 'off';
  document.head.append(meta);
}
