// The choice of a model, and the dialog of a conversation's other settings.

import { $, setText } from "./dom.js";

export class Settings {
  #listed = "";

  constructor({ onChange }) {
    const change = (name, value) => onChange({ [name]: value });
    $("#model").addEventListener("change", ({ target }) => change("model", target.value));
    $("#settings").addEventListener("input", ({ target }) => change(target.name, target.value));
    $("#open-settings").addEventListener("click", () => $("#settings").showModal());
    $("#settings form").addEventListener("submit", (event) => {
      event.preventDefault();
      $("#settings").close();
    });
  }

  show(settings, models, model) {
    const listed = JSON.stringify(models);
    if (listed !== this.#listed) {
      this.#listed = listed;
      const option = ({ id, parent }) => new Option(parent ? `${id} (adapter on ${parent})` : id, id);
      $("#model").replaceChildren(...models.map(option));
    }
    $("#model").hidden = !model;
    if (model && $("#model").value !== model.id) $("#model").value = model.id;
    $("#thinking").hidden = !model?.supports_thinking;
    for (const field of $("#settings").querySelectorAll("[name]")) {
      if (field.value !== settings[field.name]) field.value = settings[field.name];
    }
    const applied = ["temperature", "seed", ...(model?.supports_thinking ? ["thinking"] : [])];
    const chosen = applied.filter((name) => settings[name] !== "");
    setText($("#chosen"), chosen.map((name) => `${name} ${settings[name]}`).join(" · "));
  }
}
