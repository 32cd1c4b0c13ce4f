// The list of conversations.

import { $, fromTemplate, setText } from "./dom.js";

export class Sidebar {
  #items = new Map(); // by id. They are kept, since one may have the focus or be under a click
  #onDelete;

  constructor({ onNew, onDelete }) {
    this.#onDelete = onDelete;
    $("#menu").addEventListener("click", () => this.#setOpen($("#menu").getAttribute("aria-expanded") !== "true"));
    $("#new").addEventListener("click", onNew);
    $("#sidebar").addEventListener("click", ({ target }) => {
      if (target.closest("a, #new, #open-key")) this.#setOpen(false);
    });
    $("#composer").addEventListener("click", () => this.#setOpen(false));
  }

  show(entries, currentId) {
    const list = $("#chats");
    const ids = new Set(entries.map(({ id }) => id));
    for (const [id, item] of this.#items) {
      if (ids.has(id)) continue;
      item.remove();
      this.#items.delete(id);
    }
    entries.forEach(({ id, title }, index) => {
      const item = this.#items.get(id) ?? this.#newItem(id);
      if (list.children[index] !== item) list.insertBefore(item, list.children[index]);
      setText($("a", item), title);
      $("a", item).setAttribute("aria-current", id === currentId);
      $("button", item).setAttribute("aria-label", `Delete ${title}`);
    });
  }

  #newItem(id) {
    const item = fromTemplate("chat");
    $("a", item).href = `#${id}`;
    $("button", item).addEventListener("click", () => this.#onDelete(id));
    this.#items.set(id, item);
    return item;
  }

  /** It matters only on a narrow screen. */
  #setOpen(isOpen) {
    $("#menu").setAttribute("aria-expanded", isOpen);
  }
}
