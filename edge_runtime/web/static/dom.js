// Builds elements. Strings always become text nodes, so text from a device or a user is never markup.

export const getElement = (id) => document.getElementById(id);

/** Return a new element. A key of `properties` that has a hyphen is an attribute. Null and false children are left out. */
export function createElement(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (value === undefined) continue;
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

/** Set the text of the element `id`, and hide the element if the text is empty. */
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

/** Return the value of the CSS variable `name`, for drawing on a canvas. */
export const getColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
