// The form for the API key. The key lasts as long as the tab, unless it is to be remembered.

import { $, setText } from "./dom.js";
import * as storage from "./storage.js";

export class KeyForm {
  #api;
  #isAwaited = false; // the form stays until the server accepts a key

  constructor(api, { onSubmit }) {
    this.#api = api;
    const remembered = storage.read("key");
    api.key = $("#key").value = storage.read("key", "sessionStorage") ?? remembered ?? "";
    $("#remember").checked = Boolean(remembered);
    $("#open-key").addEventListener("click", () => {
      if ($("#key-form").hidden || this.#isAwaited) this.#open("Enter an API key, or nothing to forget the one in use.");
      else $("#key-form").hidden = true;
    });
    $("#key-form").addEventListener("submit", (event) => {
      event.preventDefault();
      api.key = $("#key").value.trim();
      storage.write("key", api.key || null, "sessionStorage");
      storage.write("key", ($("#remember").checked && api.key) || null);
      this.#isAwaited = true;
      setText($("#key-message"), "Checking the key…");
      onSubmit();
    });
  }

  /** Takes the server's verdict on the key in use. */
  settle(isAccepted) {
    if (!isAccepted) {
      const isWrong = Boolean(this.#api.key);
      this.#isAwaited = true;
      this.#open(isWrong ? "The server refused this API key. Check it, and try again." : "This server needs an API key.", isWrong);
    } else if (this.#isAwaited) {
      this.#isAwaited = false;
      if ($("#key-form").contains(document.activeElement)) $("#prompt").focus();
      $("#key-form").hidden = true;
    }
  }

  #open(message, isWrong = false) {
    $("#key-form").hidden = false;
    $("#key-form").classList.toggle("wrong", isWrong);
    $("#key").setAttribute("aria-invalid", isWrong);
    setText($("#key-message"), message);
    $("#key").focus();
    $("#key").select();
  }
}
