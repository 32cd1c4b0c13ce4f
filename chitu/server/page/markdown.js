// A model's Markdown as elements that can run nothing and fetch nothing.

import { $, fromTemplate, setText } from "./dom.js";
import { Marked, Tokenizer } from "./vendor/marked.esm.js";
import DOMPurify from "./vendor/purify.es.mjs";

const marked = new Marked({
  breaks: true,
  extensions: [
    {
      name: "product", // or 2*3*4 would read 234
      level: "inline",
      tokenizer(source, earlier) {
        const [raw] = /^\*+(?=\d)/.exec(source) ?? [];
        if (raw && /\d$/.test(earlier.at(-1)?.raw)) return { type: "text", raw, text: raw };
      },
    },
  ],
  // HTML is shown as the text that it is, but for <br>, which models put in tables' cells.
  tokenizer: {
    html() {},
    // Marked's own rules for these two would drop the indentation of a paragraph's lines.
    paragraph(source) {
      const token = Tokenizer.prototype.paragraph.call(this, source);
      if (!token || !/\n[ \t]/.test(token.raw)) return token;
      const text = token.raw.trim();
      return { ...token, text, tokens: this.lexer.inline(text) };
    },
    br(source) {
      const [raw] = /^(?: *|\\)\n(?!\s*$)/.exec(source) ?? [];
      return raw && { type: "br", raw };
    },
    tag(source) {
      const [raw] = /^<br ?\/?>/i.exec(source) ?? [];
      return raw && { type: "br", raw };
    },
  },
  renderer: {
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    image({ href, text }) {
      return this.link({ href, text, tokens: [{ type: "text", text: `Image: ${text || href}` }] });
    },
  },
});

const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["href", "align", "start", "class"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(?:https?:\/\/|mailto:)/i,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const sources = new WeakMap(); // by element: the Markdown that it shows

/** Call it again as the text grows. Only the blocks that changed are drawn again, in place. */
export function showMarkdown(container, text) {
  if (sources.get(container) === text) return;
  sources.set(container, text);
  try {
    const tokens = marked.lexer(text);
    const blocks = tokens.filter(({ type }) => type !== "space" && type !== "def");
    const links = JSON.stringify(tokens.links); // a later definition changes an earlier block
    blocks.forEach((token, index) => {
      const block = container.children[index] ?? container.appendChild(newBlock());
      if (sources.get(block) === token.raw + links) return;
      sources.set(block, token.raw + links);
      morph(block, draw(token));
    });
    while (container.children.length > blocks.length) container.lastChild.remove();
  } catch { // thousands of nested quotes overflow the parser's stack
    const block = newBlock();
    block.appendChild(document.createElement("p")).textContent = text;
    container.replaceChildren(block);
  }
}

const newBlock = () => Object.assign(document.createElement("div"), { dir: "auto" });

function draw(token) {
  const fragment = DOMPurify.sanitize(marked.parser([token]), ALLOWED);
  for (const link of fragment.querySelectorAll("a")) {
    if (link.href) Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
    else link.replaceWith(...link.childNodes);
  }
  for (const code of fragment.querySelectorAll("pre > code")) {
    const figure = wrap(code.parentNode, fromTemplate("code"));
    $("span", figure).textContent = code.className.replace("language-", "");
    code.removeAttribute("class");
    code.textContent = code.textContent.replace(/\n$/, "");
  }
  for (const table of fragment.querySelectorAll("table")) {
    wrap(table, document.createElement("div")).className = "table";
  }
  return fragment;
}

function wrap(element, wrapper) {
  element.replaceWith(wrapper);
  wrapper.append(element);
  return wrapper;
}

/** Gives `old` the children of `fresh`, but keeps its own where it can: they hold the selection. */
function morph(old, fresh) {
  const children = [...fresh.childNodes];
  children.forEach((child, index) => {
    const own = old.childNodes[index];
    if (!own) old.append(child);
    else if (own instanceof Text && child instanceof Text) setText(own, child.data);
    else if (own.cloneNode().isEqualNode(child.cloneNode())) morph(own, child);
    else own.replaceWith(child);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}
