// Describing elements, and bringing the page up to date with a description. Strings only ever become text nodes.

/** @typedef {{tag: string, props: Record<string, any>, children: Item[]}} Described */
/** @typedef {Described | string} Item */
/** @typedef {Item | number | boolean | null | undefined | Children} Child */
/** @typedef {Child[]} Children */

const SVG = new Set(["svg", "path", "rect", "line", "title"]);

/** Set as properties, and only when their description changes, so that what is being typed stays. */
const LIVE = new Set(["value", "checked"]);

/** @type {WeakMap<Node, Item[]>} */
const drawn = new WeakMap();

/** @type {(children: Children) => Item[]} */
const flatten = (children) =>
  children.flatMap((child) => {
    if (Array.isArray(child)) return flatten(child);
    return child == null || typeof child === "boolean" ? [] : [typeof child === "number" ? String(child) : child];
  });

/**
 * The selector is a tag and its classes, such as `a.button`. An element whose `key` changes is made afresh.
 * @type {(selector: string, props?: Record<string, any> | null, ...children: Children) => Described}
 */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const all = [...classes, props?.class].filter(Boolean).join(" ");
  return { tag: tag || "div", props: { ...props, class: all || null }, children: flatten(children) };
}

/** @type {(element: any, name: string, value: any, old: any) => void} */
function set(element, name, value, old) {
  if (name === "style") {
    for (const own of Object.keys({ ...old, ...value })) element.style.setProperty(own, value?.[own] ?? "");
  } else if (name === "value" && element.dataset.typed) {
    // Half of what is being typed, and half of an update, would make a value that nobody meant.
  } else if (name.startsWith("on") || LIVE.has(name)) {
    element[name] = value ?? (name === "value" ? "" : null);
  } else if (value == null || value === false) {
    element.removeAttribute(name);
  } else if (name !== "key") {
    element.setAttribute(name, value === true ? "" : value);
  }
}

/** @type {(element: Element, item: Described, old: Record<string, any>) => Element} */
function update(element, { props, children }, old) {
  // First, since a `select` takes only a value that it has an option for.
  patch(element, children);
  for (const name of Object.keys({ ...old, ...props })) {
    if (props[name] !== old[name]) set(element, name, props[name], old[name]);
  }
  return element;
}

/** @type {(item: Item) => Node} */
function create(item) {
  if (typeof item === "string") return document.createTextNode(item);
  const space = SVG.has(item.tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  return update(document.createElementNS(space, item.tag), item, {});
}

/** @type {(item: Item) => unknown} */
const keyOf = (item) => (typeof item === "string" ? undefined : item.props.key);

/** @type {(parent: Element, items: Item[]) => void} */
function patch(parent, items) {
  const [before, nodes] = [[...(drawn.get(parent) ?? [])], [...parent.childNodes]];
  const keys = new Set(items.map(keyOf));
  items.forEach((item, place) => {
    // A row that comes or goes must not make those beneath it afresh, since one of them may have the focus.
    const key = keyOf(item);
    if (key !== undefined && nodes[place] && keyOf(before[place]) !== key) {
      const found = before.findIndex((old, index) => index > place && keyOf(old) === key);
      if (found > 0) {
        before.splice(place, found - place);
        for (const node of nodes.splice(place, found - place)) node.remove();
      } else if (keyOf(before[place]) !== undefined && keys.has(keyOf(before[place]))) {
        before.splice(place, 0, item);
        nodes.splice(place, 0, /** @type {ChildNode} */ (parent.insertBefore(create(item), nodes[place])));
      }
    }
    const [old, node] = [before[place], nodes[place]];
    if (!node) parent.append(create(item));
    else if (typeof item === "string" || typeof old !== "object") {
      if (item !== old) node.replaceWith(create(item));
    } else if (old.tag !== item.tag || old.props.key !== item.props.key) node.replaceWith(create(item));
    else if (old !== item) update(/** @type {Element} */ (node), item, old.props);
  });
  for (const node of nodes.slice(items.length)) node.remove();
  drawn.set(parent, items);
}

/** @type {(id: string, ...children: Children) => void} */
export function draw(id, ...children) {
  patch(/** @type {Element} */ (document.getElementById(id)), flatten(children));
}

/**
 * A handler that is given its control's value.
 * @type {(take: (value: string) => unknown) => (event: Event) => void}
 */
export const withValue = (take) => (event) => void take(/** @type {HTMLInputElement} */ (event.target).value);

/**
 * Handlers for a field whose half-typed values mean something else. What is typed counts at Enter or on leaving, and what
 * is picked at once.
 * @type {(take: (value: string) => unknown) => Record<string, (event: any) => void>}
 */
export function whenSettled(take) {
  /** @type {(field: HTMLInputElement) => void} */
  const settle = (field) => {
    delete field.dataset.typed;
    take(field.value);
  };
  return {
    onkeydown: ({ key, target }) => {
      if (key === "Enter") settle(target);
      else if (key !== "Tab") target.dataset.typed = "yes";
    },
    onchange: ({ target }) => void (target.dataset.typed || settle(target)),
    onblur: ({ target }) => void (target.dataset.typed && settle(target)),
  };
}
