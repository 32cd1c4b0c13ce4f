// One conversation, and keeping it in step with storage and with other tabs.
//
// A turn is { question, images, model, thought, answer, ending, figures }. Storage holds
//   draft:ID   { text, settings }, written at each keystroke
//   entry:ID   { title, updated, revision }, for the list
//   ID         { turns, images, revision }, in IndexedDB

import * as storage from "./storage.js";

export const DEFAULT_SETTINGS = { model: "", system: "", temperature: "", seed: "", thinking: "" };

/** crypto.randomUUID would do, but plain http from another host has none. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Fires "change" when anything that is shown changes, and "fork" when it takes a new id. */
export class Conversation extends EventTarget {
  turns = [];
  text = ""; // in the box
  images = []; // Blobs, attached to that text
  running = null; // the AbortController of the answer that is being written
  problem = null; // why the last message failed: { error, isRetry }
  isDeleted = false;
  #revision = null; // of the stored turns that ours follow from
  #changes = 0; // that are not stored yet
  #queue = Promise.resolve(); // reads and writes of turns, one at a time

  constructor(id, settings) {
    super();
    this.id = id;
    this.settings = { ...DEFAULT_SETTINGS, ...settings };
    this.updated = storage.read(`entry:${id}`)?.updated ?? Date.now();
    this.readDraft();
    this.loaded = this.readTurns();
  }

  get isEmpty() {
    return !(this.turns.length || this.text.trim() || this.images.length);
  }

  get title() {
    const [first] = this.turns;
    const start = (first?.question ?? this.text).trim().slice(0, 80).replace(/\s+/g, " ") || "Image";
    return first ? start : `Draft: ${start}`;
  }

  changed() {
    this.dispatchEvent(new Event("change"));
  }

  /** Puts a message back in the box, before whatever has been typed since. */
  takeBack({ question, images }) {
    this.images = [...images, ...this.images];
    this.text = [question, this.text].filter(Boolean).join("\n\n");
    this.saveDraft();
  }

  readDraft() {
    const draft = storage.read(`draft:${this.id}`);
    this.text = draft?.text ?? "";
    this.settings = { ...this.settings, ...draft?.settings };
    this.changed();
  }

  readTurns() {
    return this.#enqueue(async () => {
      const stored = await storage.readChat(this.id);
      if (!stored || stored.revision === this.#revision || this.running || this.#changes) return;
      ({ turns: this.turns, images: this.images, revision: this.#revision } = stored);
      this.updated = storage.read(`entry:${this.id}`)?.updated ?? this.updated;
      this.changed();
    });
  }

  saveDraft() {
    if (this.isDeleted) return;
    const entry = storage.read(`entry:${this.id}`);
    // Its turns may be stored, and not read yet.
    const isStored = Boolean(entry?.revision) && entry.revision !== this.#revision;
    const isKept = isStored || !this.isEmpty;
    storage.write(`draft:${this.id}`, isKept ? { text: this.text, settings: this.settings } : null);
    if (!isStored && !this.turns.length) this.#saveEntry();
    this.changed();
  }

  saveTurns() {
    this.#changes += 1;
    this.updated = Date.now();
    this.changed();
    return this.#enqueue(() => this.#write());
  }

  /** It stays whole in memory, for `restore`. */
  async delete() {
    await this.loaded;
    this.isDeleted = true;
    this.running?.abort();
    storage.write(`entry:${this.id}`, null);
    storage.write(`draft:${this.id}`, null);
    this.changed();
    await this.#enqueue(() => storage.deleteChat(this.id));
  }

  restore() {
    this.isDeleted = false;
    this.#changes += 1;
    return this.saveAgain();
  }

  /** Writes whatever storage has refused so far. */
  saveAgain() {
    this.saveDraft();
    return this.#enqueue(() => this.#write());
  }

  async #write() {
    const changes = this.#changes;
    if (!changes || this.isDeleted) return;
    const chat = { turns: this.turns, images: this.images, revision: newId() };
    const outcome = await storage.writeChat(this.id, chat, this.#revision);
    if (outcome === "conflict") { // both versions stay: ours becomes a conversation of its own
      this.id = newId();
      this.saveDraft();
      this.dispatchEvent(new Event("fork"));
      await this.#write();
    } else if (outcome === "saved") {
      this.#revision = chat.revision;
      this.#changes -= changes;
      if (!this.isDeleted) this.#saveEntry();
    }
  }

  #saveEntry() {
    const entry = { title: this.title, updated: this.updated, revision: this.#revision };
    storage.write(`entry:${this.id}`, this.isEmpty ? null : entry);
  }

  #enqueue(job) {
    return (this.#queue = this.#queue.then(job));
  }
}
