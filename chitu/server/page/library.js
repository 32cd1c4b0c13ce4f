// All the conversations: those in storage, and those that this tab has opened.

import { Conversation } from "./conversation.js";
import * as storage from "./storage.js";

export class Library {
  #opened = new Set(); // they go on answering out of view, and outlive a failure to store them
  #entries = new Map(); // by id, as stored
  #listeners;

  constructor({ onChange, onFork }) {
    this.#listeners = { onChange, onFork };
    storage.idsOf("entry").forEach((id) => this.#readEntry(id));
    storage.onOtherTab((kind, id) => {
      const conversation = this.#find(id);
      if (kind === "draft") conversation?.readDraft();
      if (kind !== "entry") return;
      if (this.#readEntry(id)) {
        if (conversation) conversation.isDeleted = false;
        conversation?.readTurns();
      } else if (conversation?.turns.length && !conversation.running) {
        conversation.isDeleted = true;
      }
      onChange();
    });
  }

  /** An unknown id gives an empty conversation, with these settings. */
  open(id, settings) {
    const known = this.#find(id);
    if (known) return known;
    const conversation = new Conversation(id, settings);
    conversation.addEventListener("change", this.#listeners.onChange);
    conversation.addEventListener("fork", () => {
      storage.idsOf("entry").forEach((each) => this.#readEntry(each));
      this.#listeners.onFork(conversation);
    });
    conversation.loaded.then(() => this.#entries.delete(id)); // it speaks for itself from then on
    this.#opened.add(conversation);
    return conversation;
  }

  /** Each one's { id, title, updated }, the latest first. */
  list() {
    const all = new Map(this.#entries);
    for (const { id, title, updated, isEmpty, isDeleted } of this.#opened) {
      if (isDeleted) all.delete(id);
      else if (!isEmpty) all.set(id, { id, title, updated });
    }
    return [...all.values()].sort((a, b) => b.updated - a.updated);
  }

  #find(id) {
    return [...this.#opened].find((conversation) => conversation.id === id);
  }

  #readEntry(id) {
    const entry = storage.read(`entry:${id}`);
    if (entry) this.#entries.set(id, { ...entry, id });
    else this.#entries.delete(id);
    return entry;
  }
}
