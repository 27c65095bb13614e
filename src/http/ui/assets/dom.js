/** @file DOM lookup, HTML parsing and in-place patching. */

/**
 * Returns the element that matches `selector`, and throws unless it is an instance of `type`.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @param {ParentNode} root
 * @returns {T}
 */
export function findElement(selector, type, root = document) {
  const element = root.querySelector(selector);
  if (!(element instanceof type)) throw new Error(`no ${type.name} matches ${selector}`);
  return element;
}

/**
 * @param {string} html Trusted markup from the daemon, which escapes every value.
 * @returns {DocumentFragment}
 */
export function parseHtml(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

/** @param {Node} node */
const getNodeId = (node) => (node instanceof Element ? node.id : "");

/**
 * Patches `current` to match `updated` with minimal changes, preserving focus, selection, scroll position and input.
 * Children are matched by id, or else by position. An element is skipped while its `data-keep` is unchanged.
 * @param {Node} current
 * @param {Node} updated Its children that have no match in `current` are moved there.
 */
export function patchNode(current, updated) {
  if (current.isEqualNode(updated)) return;
  if (!(current instanceof Element && updated instanceof Element)) {
    current.nodeValue = updated.nodeValue;
    return;
  }
  const keepKey = current.getAttribute("data-keep");
  if (keepKey !== null && keepKey === updated.getAttribute("data-keep")) return;
  for (const name of current.getAttributeNames()) {
    if (name !== "open" && !updated.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of updated.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }

  // Use `childNodes`, because a form field named "children" shadows the form's `children` property.
  const expectedIds = new Set([...updated.childNodes].map(getNodeId));
  for (const child of [...current.childNodes]) {
    if (getNodeId(child) && !expectedIds.has(getNodeId(child))) child.remove();
  }
  const childrenById = new Map([...current.childNodes].map((child) => [getNodeId(child), child]));
  let next = current.firstChild;
  for (const child of [...updated.childNodes]) {
    const match = getNodeId(child) ? childrenById.get(getNodeId(child)) : next && !getNodeId(next) ? next : undefined;
    if (match?.nodeName !== child.nodeName) {
      current.insertBefore(child, next);
      continue;
    }
    while (next && next !== match && !getNodeId(next)) next = removeAndGetNext(next);
    if (next === match) next = match.nextSibling;
    else current.insertBefore(match, next);
    patchNode(match, child);
  }
  while (next) next = removeAndGetNext(next);
}

/**
 * Removes `node` and returns its next sibling.
 * @param {ChildNode} node
 */
function removeAndGetNext(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}
