// Describes elements, and changes the document to match. Strings only ever become text nodes, and elements
// that stay are kept, so that drawing again disturbs no focus, selection or typing.

/**
 * @typedef {{tag: string, props: Record<string, unknown>, children: Child[]}} View
 * @typedef {View | string | number | boolean | null | undefined | Children} Child
 * @typedef {{[index: number]: Child, length: number}} Children
 */

const SVG = "http://www.w3.org/2000/svg";

/** @type {WeakMap<Node, {key: string, props: View["props"]}>} */
const drawn = new WeakMap();

/**
 * `selector` is a tag and its classes, such as `p.muted`. Among `props`, `key` tells siblings apart when their
 * order may change, `onNAME` is a listener, `--NAME` is a CSS variable, and the rest are attributes.
 * @param {string} selector
 * @param {View["props"]} [props]
 * @param {Child[]} children
 * @returns {View}
 */
export function h(selector, props = {}, ...children) {
  const [tag = "div", ...classes] = selector.split(".");
  const className = [...classes, props.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: className || null }, children };
}

/**
 * A child without a key is known by its place, in which children that are left out count too.
 * @param {Child} child
 * @param {string} place
 * @returns {[key: string, view: View | string][]}
 */
function flatten(child, place) {
  if (child === null || child === undefined || typeof child === "boolean") return [];
  if (typeof child !== "object") return [[place, String(child)]];
  if ("tag" in child) return [[`${child.tag} ${child.props.key ?? place}`, child]];
  return Array.from(child).flatMap((inner, index) => flatten(inner, `${place}/${index}`));
}

/**
 * @param {HTMLElement} element
 * @param {string} name
 * @param {unknown} value
 */
function setProp(element, name, value) {
  if (name === "key") return;
  if (name.startsWith("on")) Reflect.set(element, name, value || null);
  else if (name.startsWith("--")) element.style.setProperty(name, String(value ?? ""));
  else if (value === null || value === undefined || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : String(value));
}

/**
 * @param {Element} parent
 * @param {View | string} view
 */
function create(parent, view) {
  if (typeof view === "string") return document.createTextNode(view);
  const isSvg = view.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, view.tag) : document.createElement(view.tag);
}

/**
 * Makes the children of `parent` match `content`.
 * @param {Element} parent
 * @param {Child} content
 */
export function render(parent, content) {
  const wanted = flatten(content, "");
  const keys = new Set(wanted.map(([key]) => key));
  /** @type {Map<string, ChildNode>} */
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = drawn.get(node)?.key;
    if (key !== undefined && keys.has(key) && !kept.has(key)) kept.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, view] of wanted) {
    const node = kept.get(key) ?? create(parent, view);
    kept.delete(key);
    if (typeof view === "string") {
      if (node.nodeValue !== view) node.nodeValue = view;
      drawn.set(node, { key, props: {} });
    } else {
      const element = /** @type {HTMLElement} */ (node);
      const old = drawn.get(node)?.props ?? {};
      for (const name of Object.keys({ ...old, ...view.props })) {
        if (old[name] !== view.props[name]) setProp(element, name, view.props[name]);
      }
      drawn.set(node, { key, props: view.props });
      render(element, view.children);
    }
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * An element that is known to be in the document.
 * @param {string} id
 */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}
