// The box: its text, its images, and the button that sends or stops.

import { $, setText } from "./dom.js";
import { readImage, showImages } from "./images.js";
import { notify, withdraw } from "./notices.js";

const hasTouchKeyboard = () => matchMedia("(hover: none) and (pointer: coarse)").matches;

export class Composer {
  #conversation = null;
  #model = null;
  #box = $("#prompt");

  constructor({ onSend }) {
    const box = this.#box;
    box.addEventListener("input", () => {
      this.#conversation.text = $("#box").dataset.text = box.value;
      this.#conversation.saveDraft();
    });
    box.addEventListener("keydown", (event) => {
      // An input method has its own use for these keys. Safari says so only by the key code.
      if (event.isComposing || event.keyCode === 229) return;
      if (event.key === "Escape") this.#conversation.running?.abort();
      if (event.key !== "Enter" || event.shiftKey) return;
      if (hasTouchKeyboard() && !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      if (!event.repeat) onSend();
    });
    $("#send").addEventListener("click", () => {
      if (this.#conversation.running) this.#conversation.running.abort();
      else onSend();
      this.focus();
    });

    $("#attach").addEventListener("click", () => $("#files").click());
    $("#files").addEventListener("change", ({ target }) => {
      this.#attach([...target.files]);
      target.value = "";
    });
    box.addEventListener("paste", (event) => {
      // A spreadsheet copies its cells both as text and as a picture.
      if (!event.clipboardData.types.includes("text/plain")) this.#takeFiles(event, event.clipboardData);
    });
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => this.#takeFiles(event, event.dataTransfer));
  }

  /** Not on a phone, where a keyboard would cover the answer. */
  focus() {
    if (!hasTouchKeyboard()) this.#box.focus();
  }

  show(conversation, model) {
    this.#conversation = conversation;
    this.#model = model;
    if (this.#box.value !== conversation.text) this.#box.value = $("#box").dataset.text = conversation.text;
    setText($("#send"), conversation.running ? "Stop" : "Send");
    $("#send").classList.toggle("stop", Boolean(conversation.running));
    $("#attach").hidden = !model?.supports_images;
    showImages($("#attached"), conversation.images, (removed) => {
      conversation.images = conversation.images.filter((image) => image !== removed);
      conversation.saveTurns();
      this.focus();
    });
  }

  #takeFiles(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    this.#attach([...files]);
  }

  #attach(files) {
    const conversation = this.#conversation;
    const refuse = (text) => notify("images", text, { isError: true });
    withdraw("images");
    if (!this.#model?.supports_images) return refuse("This model takes no images.");
    // Sending waits for this, so a quick Enter does not leave the images behind.
    conversation.loaded = conversation.loaded.then(() => this.#read(files, conversation, refuse));
  }

  async #read(files, conversation, refuse) {
    for (const file of files) {
      try {
        const image = await readImage(file);
        conversation.images = [...conversation.images, image];
        conversation.saveTurns();
      } catch {
        refuse(`${file.name} is not an image that this browser can read.`);
      }
    }
  }
}
