// What the browser keeps. Small values go to Web Storage, which is written at once, and tells other
// tabs. Turns and images go to IndexedDB, which has room. A failure shows a notice, and never throws.

import { notify, withdraw } from "./notices.js";

const PREFIX = `chitu:${location.pathname}:`; // servers behind one proxy share an origin
const unsaved = new Set(); // names whose latest write failed
let database;

function report(name, error) {
  if (!error) {
    if (unsaved.delete(name) && !unsaved.size) withdraw("storage");
    return;
  }
  unsaved.add(name);
  const text =
    error.name === "QuotaExceededError"
      ? "The browser's storage is full, so changes last only until you leave. Delete a chat to make room."
      : "The browser blocks this page's storage, so chats last only until you leave.";
  notify("storage", text, { isError: true });
}

function attempt(name, action) {
  try {
    return action();
  } catch (error) {
    report(name, error);
    return null;
  }
}

export function read(name, area = "localStorage") {
  return attempt(name, () => JSON.parse(window[area].getItem(PREFIX + name)));
}

/** null removes it. */
export function write(name, value, area = "localStorage") {
  attempt(name, () => {
    if (value === null) window[area].removeItem(PREFIX + name);
    else window[area].setItem(PREFIX + name, JSON.stringify(value));
    report(name, null);
  });
}

/** The ids of the values that are named `kind:id`. */
export function idsOf(kind) {
  const start = `${PREFIX}${kind}:`;
  const names = attempt(kind, () => Object.keys(localStorage)) ?? [];
  return names.filter((name) => name.startsWith(start)).map((name) => name.slice(start.length));
}

/** Calls `listener(kind, id)` when another tab writes `kind:id`. */
export function onOtherTab(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(...key.slice(PREFIX.length).split(":"));
  });
}

/** Runs `change(stored, store)` in one transaction. Gives its result, or undefined on failure. */
async function transact(id, mode, change) {
  try {
    database ??= new Promise((resolve, reject) => {
      const opening = indexedDB.open(PREFIX, 1);
      opening.onupgradeneeded = () => opening.result.createObjectStore("chats");
      opening.onsuccess = () => resolve(opening.result);
      opening.onerror = () => reject(opening.error);
    });
    const transaction = (await database).transaction("chats", mode);
    const store = transaction.objectStore("chats");
    const result = await new Promise((resolve, reject) => {
      let outcome;
      store.get(id).onsuccess = ({ target }) => (outcome = change(target.result, store));
      transaction.oncomplete = () => resolve(outcome);
      transaction.onabort = () => reject(transaction.error ?? new Error("aborted"));
    });
    if (mode === "readwrite") report(id, null);
    return result;
  } catch (error) {
    database = null; // the browser may have closed it
    report(id, error);
    return undefined;
  }
}

export const readChat = (id) => transact(id, "readonly", (stored) => stored);

export const deleteChat = (id) => transact(id, "readwrite", (_, store) => void store.delete(id));

/** Gives "saved", or "conflict" if another tab has written since `revision`. */
export function writeChat(id, chat, revision) {
  return transact(id, "readwrite", (stored, store) => {
    if (stored && stored.revision !== revision) return "conflict";
    store.put(chat, id);
    return "saved";
  });
}
