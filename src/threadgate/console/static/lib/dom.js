// Builds elements. A string always becomes a text node, so nothing that a user wrote is ever parsed.

export function h(selector, attributes, ...children) {
  return build(selector, attributes, children, (tag) => document.createElement(tag));
}

export function svg(selector, attributes, ...children) {
  return build(selector, attributes, children, (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
}

/** Replaces an element's children. Lists are flattened, and null, undefined and false are left out. */
export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

function build(selector, attributes, children, create) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}
