// Strings only ever become text nodes here, so nobody's words can be markup.
export function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export const byId = (id) => document.getElementById(id);

// Each part is a class and its share of the whole.
export function bar(...parts) {
  const pieces = parts.map(([kind, share]) => {
    const piece = element("span", kind);
    piece.style.width = `${100 * Math.min(1, share || 0)}%`;
    return piece;
  });
  return element("div", "bar", pieces);
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
