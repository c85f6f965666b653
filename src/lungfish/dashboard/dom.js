// Building the page. Strings only ever become text nodes, so nothing that a model or a user writes is markup.

export const $ = (id) => document.getElementById(id);

/** `element("span.pill.good", "Ready")` */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter((child) => child != null));
  return node;
}

// Both leave alone what has not changed, which keeps a selection and spares a screen reader.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setChildren(node, children) {
  const same = children.length === node.children.length && children.every((new_, i) => new_.isEqualNode(node.children[i]));
  if (!same) node.replaceChildren(...children);
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const duration = (seconds) => (seconds < 1 ? `${count(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${bytes} B`;
}
