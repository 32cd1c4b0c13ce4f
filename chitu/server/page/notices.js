// Messages above the box. Each topic shows one at a time.

import { $, fromTemplate } from "./dom.js";

const shown = new Map(); // by topic: { text, element }

/** `action` is { label, run }. A notice that has been dismissed stays so until its text changes. */
export function notify(topic, text, { action, isError = false, onDismiss } = {}) {
  if (!action && shown.get(topic)?.text === text) return;
  withdraw(topic);
  const element = fromTemplate("notice");
  element.dataset.topic = topic;
  if (isError) element.setAttribute("role", "alert");
  $("p", element).textContent = text;
  const onClick = (button, run) =>
    button.addEventListener("click", () => {
      element.remove();
      $("#prompt").focus();
      run?.();
    });
  onClick($(".icon", element), onDismiss);
  onClick($(".action", element), action?.run);
  if (action) $(".action", element).textContent = action.label;
  else $(".action", element).remove();
  $("#notices").append(element);
  shown.set(topic, { text, element });
}

export function withdraw(topic) {
  shown.get(topic)?.element.remove();
  shown.delete(topic);
}
