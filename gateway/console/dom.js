// A small virtual DOM. A page describes its elements with `h`, and `render` compares that
// description with the previous one and changes only what differs. Elements that survive keep
// their focus, their scroll position and any text that is being typed.
//
// A string only ever becomes a text node, so data from the cluster cannot inject markup.

/** @typedef {Record<string, any>} Props */

/**
 * The description of an element.
 * @typedef {object} VElement
 * @property {string} tag
 * @property {Props} props
 * @property {VNode[]} children
 */

/** @typedef {VElement | string} VNode */

/**
 * Booleans, null and undefined render nothing, so a child can be written `condition && h(...)`.
 * @typedef {VNode | number | boolean | null | undefined | Children} Child
 */

/** @typedef {Child[]} Children */

const HTML_NAMESPACE = "http://www.w3.org/1999/xhtml";
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path", "rect", "line", "title"]);

/**
 * These props are set as properties of the element rather than as attributes. Like all props, they
 * are set only when their description changes, so a render keeps what the user has entered.
 */
const INPUT_PROPERTIES = new Set(["value", "checked"]);

/**
 * The description from which each element's children were last rendered.
 * @type {WeakMap<Node, VNode[]>}
 */
const renderedChildren = new WeakMap();

/**
 * Describes an element.
 * @param {string} selector A tag and its classes, such as `a.button`. The default tag is `div`.
 * @param {Props | null} [props] An element whose `key` changes is replaced rather than updated.
 * @param {Children} children
 * @returns {VElement}
 */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const className = [...classes, props?.class].filter(Boolean).join(" ");
  return {
    tag: tag || "div",
    props: { ...props, class: className || null },
    children: flatten(children),
  };
}

/**
 * Updates the contents of the element with this id to match `children`.
 * @param {string} id
 * @param {Children} children
 */
export function render(id, ...children) {
  const parent = /** @type {Element} */ (document.getElementById(id));
  patchChildren(parent, flatten(children));
}

/**
 * @param {Children} children
 * @returns {VNode[]}
 */
function flatten(children) {
  return children.flatMap((child) => {
    if (Array.isArray(child)) return flatten(child);
    if (child == null || typeof child === "boolean") return [];
    if (typeof child === "number") return [String(child)];
    return [child];
  });
}

/**
 * @param {Element} parent
 * @param {VNode[]} children
 */
function patchChildren(parent, children) {
  // These two arrays stay aligned: `previous[index]` describes `nodes[index]`.
  const previous = [...(renderedChildren.get(parent) ?? [])];
  const nodes = [...parent.childNodes];
  const currentKeys = new Set(children.map(keyOf));

  /**
   * Removes or inserts nodes so that the node at `index` has the child's key. Otherwise a row that
   * comes or goes would replace all the rows below it, and one of those may have the focus.
   * @param {VNode} child
   * @param {number} index
   */
  function alignByKey(child, index) {
    const key = keyOf(child);
    if (key === undefined || !nodes[index]) return;
    const previousKey = keyOf(previous[index]);
    if (previousKey === key) return;

    const laterIndex = previous.findIndex((old, other) => other > index && keyOf(old) === key);
    if (laterIndex >= 0) {
      const removedCount = laterIndex - index;
      previous.splice(index, removedCount);
      for (const node of nodes.splice(index, removedCount)) node.remove();
    } else if (previousKey !== undefined && currentKeys.has(previousKey)) {
      const inserted = parent.insertBefore(createNode(child), nodes[index]);
      previous.splice(index, 0, child);
      nodes.splice(index, 0, inserted);
    }
  }

  for (const [index, child] of children.entries()) {
    alignByKey(child, index);
    if (nodes[index]) {
      patchNode(nodes[index], child, previous[index]);
    } else {
      parent.append(createNode(child));
    }
  }
  for (const node of nodes.slice(children.length)) node.remove();
  renderedChildren.set(parent, children);
}

/**
 * @param {VNode} child
 * @returns {unknown}
 */
function keyOf(child) {
  return typeof child === "string" ? undefined : child.props.key;
}

/**
 * Updates a node in place if it is still the same element, and otherwise replaces it.
 * @param {ChildNode} node
 * @param {VNode} current
 * @param {VNode | undefined} previous
 */
function patchNode(node, current, previous) {
  if (current === previous) return;
  const isSameElement =
    typeof current === "object" &&
    typeof previous === "object" &&
    current.tag === previous.tag &&
    current.props.key === previous.props.key;
  if (isSameElement) {
    updateElement(/** @type {Element} */ (node), current, previous.props);
  } else {
    node.replaceWith(createNode(current));
  }
}

/**
 * @param {VNode} child
 * @returns {ChildNode}
 */
function createNode(child) {
  if (typeof child === "string") return document.createTextNode(child);
  const namespace = SVG_TAGS.has(child.tag) ? SVG_NAMESPACE : HTML_NAMESPACE;
  const element = document.createElementNS(namespace, child.tag);
  updateElement(element, child, {});
  return element;
}

/**
 * @param {Element} element
 * @param {VElement} description
 * @param {Props} previousProps
 */
function updateElement(element, { props, children }, previousProps) {
  // The children come first, because a `select` accepts only a value that it has an option for.
  patchChildren(element, children);
  for (const name of Object.keys({ ...previousProps, ...props })) {
    if (props[name] !== previousProps[name]) {
      setProp(element, name, props[name], previousProps[name]);
    }
  }
}

/**
 * @param {any} element
 * @param {string} name
 * @param {any} value
 * @param {any} previousValue
 */
function setProp(element, name, value, previousValue) {
  // A field has `data-typed` while it holds an unfinished edit. Updating it then would mix half of
  // the edit with the update, and make a value that nobody meant.
  if (name === "value" && element.dataset.typed) return;

  if (name === "style") {
    for (const property of Object.keys({ ...previousValue, ...value })) {
      element.style.setProperty(property, value?.[property] ?? "");
    }
  } else if (name.startsWith("on") || INPUT_PROPERTIES.has(name)) {
    const emptyValue = name === "value" ? "" : null;
    element[name] = value ?? emptyValue;
  } else if (value == null || value === false) {
    element.removeAttribute(name);
  } else if (name !== "key") {
    element.setAttribute(name, value === true ? "" : value);
  }
}

/**
 * Returns the form control that an event happened in.
 * @param {Event} event
 */
export function inputOf(event) {
  return /** @type {HTMLInputElement} */ (event.target);
}

/**
 * Returns an event handler that passes its control's value to `handle`.
 * @param {(value: string) => unknown} handle
 * @returns {(event: Event) => void}
 */
export function withValue(handle) {
  return (event) => {
    handle(inputOf(event).value);
  };
}

/**
 * Returns the event handlers for a field, such as a date, whose half-typed values mean something
 * else. A typed value is passed to `handle` on Enter or when the field loses the focus. A value
 * from the field's picker is passed at once.
 * @param {(value: string) => unknown} handle
 * @returns {Props}
 */
export function onFinishedEdit(handle) {
  /** @param {HTMLInputElement} input */
  function finish(input) {
    delete input.dataset.typed;
    handle(input.value);
  }

  return {
    /** @param {KeyboardEvent} event */
    onkeydown(event) {
      const input = inputOf(event);
      if (event.key === "Enter") {
        finish(input);
      } else if (event.key !== "Tab") {
        input.dataset.typed = "yes";
      }
    },
    /** @param {Event} event */
    onchange(event) {
      const input = inputOf(event);
      if (!input.dataset.typed) finish(input);
    },
    /** @param {Event} event */
    onblur(event) {
      const input = inputOf(event);
      if (input.dataset.typed) finish(input);
    },
  };
}
