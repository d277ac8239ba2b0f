// What the views are built from. A string only ever becomes a text node, so it stays text.

/** @import { Answer, ByClass, Spec, Status } from "./api.js" */
/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {(seconds: number, job: () => Promise<unknown>) => () => Promise<void>} Poll */
/** @typedef {{main: HTMLElement, signal: AbortSignal, poll: Poll}} View */

/** @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag @param {string | Partial<HTMLElementTagNameMap[T]>} props or just the class
 * @param {Child[]} children */
export function h(tag, props = "", ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof props === "string" ? props && { className: props } : props);
  element.append(...children.filter((child) => typeof child === "string" || !!child));
  return element;
}

/** Replaces the children. What was open or focused stays so, and equal content is left alone.
 * @param {HTMLElement} parent @param {Child[]} children */
export function fill(parent, ...children) {
  const made = h("div", "", ...children);
  const fresh = [...made.childNodes];
  const old = parent.childNodes;
  const isOpen = [...parent.querySelectorAll("details")].map((details) => details.open);
  for (const [i, details] of [...made.querySelectorAll("details")].entries())
    details.open = isOpen[i];
  if (fresh.length === old.length && fresh.every((node, i) => node.isEqualNode(old[i]))) return;
  const focused = parent.contains(document.activeElement) && document.activeElement?.textContent;
  parent.replaceChildren(...fresh);
  for (const control of parent.querySelectorAll("a, button, summary")) {
    if (control instanceof HTMLElement && control.textContent === focused) control.focus();
  }
}

/** @param {number | null | undefined} n */
export const count = (n) => n?.toLocaleString("en") ?? "–";
/** @param {number | null | undefined} share */
export const percent = (share) =>
  typeof share === "number" ? `${(share * 100).toFixed(1)}%` : "–";
/** @param {string} iso */
export const time = (iso) =>
  new Date(iso).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
/** @param {ByClass} values */
export const ranked = (values = {}) => Object.entries(values).sort((a, b) => b[1] - a[1]);
/** @param {string} model */
export const address = (model, view = "") => `#/models/${encodeURIComponent(model)}${view}`;
/** @param {Child[]} children */
export const hint = (...children) => h("p", "muted", ...children);
/** @param {string} title @param {Child[]} children */
export const card = (title, ...children) => h("section", "card", h("h2", "", title), ...children);
/** @param {string} title @param {string} advice */
export const empty = (title, advice, command = "") =>
  h("div", "empty", h("h2", "", title), hint(advice), !!command && h("code", "", command));
/** @param {string} label @param {() => unknown} onclick */
export const button = (label, onclick, key = "", className = "") =>
  h("button", { type: "button", onclick, className }, label, !!key && h("kbd", "", key));

/** @param {Status} status @returns {Record<string, string>} */
export const figures = (status) => ({
  Events: count(status.events),
  Accuracy: status.micro_f1 ? `F1 ${percent(status.micro_f1)}` : percent(status.rolling_accuracy),
  Precision: percent(status.precision),
  Coverage: percent(status.coverage),
  Queue: count(status.review_waiting),
  Backlog: count(status.unread + status.pending),
});

/** Why a model is not learning or answering. @param {Status} status */
export function warnings({ paused, trainers, unread, parent_problem }) {
  const found = Object.entries(paused).map(([role, why]) => `Paused by a ${role}: ${why}`);
  if (parent_problem) found.push(`Answering without its parent: ${parent_problem}`);
  if (unread && !trainers) found.push("No trainer runs. Start one with tallybayes serve.");
  return found.map((text) => h("p", "warning", text));
}

/** @param {[string, number][]} items @param {(n: number) => string} format */
export function bars(items, format, full = Math.max(...items.map(([, n]) => Math.abs(n)))) {
  const rows = items.map(([name, value]) => {
    const bar = h("i", value < 0 ? "against" : "");
    bar.style.width = `${(100 * Math.abs(value)) / (full || 1)}%`;
    return h("li", "", h("bdi", "", name), h("span", "bar", bar), h("span", "", format(value)));
  });
  return h("ul", "bars", ...rows);
}

/** How far a term favours a class over the best of the others; for a tag, over its absence.
 * @param {Spec} spec @param {ByClass} term @param {string} name @param {string[]} others */
export function lead(spec, term, name, others) {
  const of = (/** @type {string} */ key) => term[key] ?? -20; // null: the class is ruled out
  return of(name) - (spec.multilabel ? 0 : Math.max(...others.filter((o) => o !== name).map(of)));
}

const LETTER = String.raw`[\p{L}\p{N}_]`;
const UNSPACED = /[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]/; // Thai to Khmer, kana and Han

/** A field's text. Each word that decided is marked in the colour of the class that it favours.
 * @param {Spec} spec @param {Answer} answer @param {string[]} classes
 * @param {string} field @param {string} text */
export function marked(spec, answer, classes, field, text) {
  const words = Object.entries(answer.explanation?.tokens[field] ?? {})
    .flatMap(([word, term]) =>
      classes.map((c, at) => ({ word, at, by: lead(spec, term, c, Object.keys(term)) })),
    )
    .sort((a, b) => b.by - a.by)
    .filter(({ by }, _, [strongest]) => by > 0.1 && by >= strongest.by / 5);
  const patterns = words.map(({ word }) => {
    const literal = word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replaceAll(" ", "[\\s\\p{P}]+");
    return UNSPACED.test(word) ? `(${literal})` : `(?<!${LETTER})(${literal})(?!${LETTER})`;
  });
  const prose = h("p", { className: "prose", dir: "auto" });
  let done = 0;
  for (const match of words.length ? text.matchAll(new RegExp(patterns.join("|"), "giu")) : []) {
    const { at } = words[match.slice(1).findIndex(Boolean)];
    const mark = h("mark", { className: `c${at}`, title: `Points to ${classes[at]}` }, match[0]);
    prose.append(text.slice(done, match.index), mark);
    done = match.index + match[0].length;
  }
  prose.append(text.slice(done));
  return prose;
}

/** Asks before a step that is hard to take back.
 * @param {string} title @param {string} text @param {string} action @returns {Promise<boolean>} */
export function confirm(title, text, action) {
  const dialog = h("dialog", { ariaLabel: title }, h("h2", "", title), hint(text));
  const yes = button(action, () => dialog.close("yes"), "↵", "primary");
  const buttons = h(
    "div",
    "buttons",
    yes,
    button("Cancel", () => dialog.close(), "Esc"),
  );
  dialog.append(buttons);
  dialog.onkeydown = (event) => !event.repeat; // a held key confirms nothing
  document.querySelector("main")?.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
