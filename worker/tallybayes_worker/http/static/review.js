// Review: one reserved row at a time. It leaves the screen only once a trainer has stored its label.
// No row shows its status or its probabilities, so an audit looks like any other.

import { ApiError, call, change, predict } from "./api.js";
import { button, confirm, count, empty, fill, h, hint, marked, ranked, time } from "./ui.js";

/** @import { Answer, Model, Row, Spec, Status } from "./api.js" */
/** @import { View } from "./ui.js" */
/** @typedef {Answer & {id: string, row: Row | null, cursor: string, served_at: string | null}} Queued */

const MOST_MATCHES = 6;
const ANSWER_MS = 2000; // after that, the answer that was served will do

/** @param {View} view @param {Model} model */
export function review({ main, signal, poll }, model) {
  const { path, spec } = model;
  if (!spec.id_field) {
    const advice = "Give its spec an id_field, and the rows that it is unsure of wait here.";
    return main.append(empty("This model keeps no rows", advice));
  }
  const noun = spec.multilabel ? "tag" : "class";
  const reviewer = crypto.getRandomValues(new Uint32Array(3)).join("-");
  /** @type {Queued | undefined} */
  let current;
  /** The cursor of the last row that was skipped. @type {string | undefined} */
  let after;
  /** What undo takes back, oldest first. @type {{id: string, after?: string, saved: boolean}[]} */
  const steps = [];
  /** Every class, likeliest first; and those on the number keys. @type {string[][]} */
  let [classes, offered] = [[], []];
  /** @type {Set<string>} */
  let tags = new Set();
  let [highlighted, isBusy] = [0, false];
  /** Each change of the reservation waits for the one before. @type {Promise<unknown>} */
  let turn = Promise.resolve();

  const [waiting, sheet, choices] = [hint(), h("div"), h("div", "choices")];
  const message = h("p", { role: "status" });
  const matches = h("div", { id: "matches", role: "listbox", ariaLabel: "Matches" });
  const ariaLabel = `Find ${spec.classes ? "" : "or add "}a ${noun}`;
  const finder = h("input", {
    role: "combobox",
    ariaLabel,
    placeholder: ariaLabel,
  });
  Object.assign(finder, { autocomplete: "off", autocapitalize: "off", spellcheck: false });
  finder.setAttribute("aria-controls", matches.id);
  const undoButton = button("Undo", undo, "←", "quiet");
  const tools = h(
    "div",
    "buttons",
    h("div", "finder", matches, finder),
    button("Skip", skip, "→", "quiet"),
    button("Forget", forget, "Del", "quiet"),
    spec.multilabel && button("Save", () => save([...tags]), "↵", "primary"),
  );
  const controls = h("div", { hidden: true }, choices, tools);
  const footer = h("footer", "", controls, h("div", "buttons", message, waiting, undoButton));
  main.classList.add("review");
  main.append(sheet, footer);

  /** @param {{id?: string, cursor?: string, limit?: number}} which
   * @returns {Promise<Queued | undefined>} */
  async function reserve(which) {
    const query = { reviewer, ...(signal.aborted ? { limit: 0 } : which) };
    const page = await call(`${path}/review`, { method: "POST", query, keepalive: true });
    waiting.textContent = `${count(page.waiting)} waiting`;
    return page.rows[0];
  }

  /** Shows the row with that id, or else the next. @param {string} [id] */
  async function advance(id) {
    const next = (id && (await reserve({ id }))) || (await reserve({ limit: 1, cursor: after }));
    if (!next) return fill(sheet, nothingToReview());
    /** @type {[Status, Answer]} */
    const [status, answer] = await Promise.all([
      call(path),
      predict(model, next.row ?? {}, ANSWER_MS).catch(() => next),
    ]);
    const known = [...ranked(answer.probabilities), ...ranked(status.classes)].map(
      ([name]) => name,
    );
    classes = [...known, ...(spec.classes ?? [])];
    classes = classes.filter((name, at) => classes.findIndex((c) => same(c, name)) === at);
    tags = new Set(answer.labels);
    offered = [...new Set([...tags, ...classes.slice(0, spec.multilabel ? 6 : 3)])];
    current = next;
    fill(sheet, rowCard(spec, next, answer, offered.slice(0, 3)));
    showChoices();
    scrollTo(0, 0);
  }

  function nothingToReview() {
    const advice = "Rows that the model is unsure of appear here by themselves, and so do audits.";
    if (!after) return empty("Nothing for you to review", advice);
    const note = empty("You have reached the end", "The rows that you skipped are in the queue.");
    note.append(button("Start again", skip, "→"));
    return note;
  }

  function showChoices() {
    const buttons = offered.map((name, at) => {
      const choice = button(name, () => take(name), at < 9 ? `${at + 1}` : "", `c${at}`);
      return Object.assign(choice, { ariaPressed: spec.multilabel ? `${tags.has(name)}` : null });
    });
    fill(choices, ...buttons, !offered.length && hint(`Type the name of the first ${noun}.`));
  }

  /** @param {string} a @param {string} b */
  function same(a, b) {
    return spec.case_sensitive ? a === b : a.toLowerCase() === b.toLowerCase();
  }

  function showMatches(at = 0) {
    const typed = finder.value.trim();
    const place = (/** @type {string} */ name) => name.toLowerCase().indexOf(typed.toLowerCase());
    const found = classes
      .filter((name) => typed && place(name) >= 0)
      .sort((a, b) => +same(b, typed) - +same(a, typed) || place(a) - place(b))
      .slice(0, MOST_MATCHES);
    const options = found.map((name) => button(name, () => take(name)));
    if (typed && !spec.classes && !found.some((name) => same(name, typed))) {
      options.push(button(`New ${noun} “${typed}”…`, () => create(typed)));
    }
    highlighted = (at + options.length) % options.length;
    for (const [i, option] of options.entries()) {
      const ariaSelected = `${i === highlighted}`;
      Object.assign(option, { id: `match${i}`, role: "option", tabIndex: -1, ariaSelected });
    }
    matches.replaceChildren(...options);
    if (typed && !options.length) matches.append(hint(`The spec lists no such ${noun}.`));
    finder.ariaExpanded = `${!!typed}`;
    finder.setAttribute("aria-activedescendant", options[highlighted]?.id ?? "");
  }

  function closeFinder() {
    finder.value = "";
    showMatches();
    if (document.activeElement === finder) main.focus({ preventScroll: true });
  }

  /** @param {string} name */
  async function create(name) {
    const text = `The model has no ${noun} of that name yet. It learns it from this row on.`;
    if (await confirm(`Add the ${noun} “${name}”?`, text, "Add")) take(name);
  }

  /** @param {string} name */
  function take(name) {
    if (isBusy) return;
    closeFinder();
    if (!spec.multilabel) return save(name);
    if (!tags.delete(name)) tags.add(name);
    if (!offered.includes(name)) offered.push(name);
    if (!classes.includes(name)) classes.push(name);
    showChoices();
  }

  /** @param {string} text */
  function say(text, className = "muted") {
    Object.assign(message, { textContent: text, className });
  }

  /** Does one step and moves on. If the step fails, the row stays.
   * @param {string} failure @param {() => Promise<string>} step returns what it did
   * @param {string} [id] the row to show next */
  async function act(failure, step, id) {
    if (isBusy) return;
    isBusy = true;
    main.ariaBusy = "true";
    say("");
    try {
      await inTurn(async () => {
        say(await step());
        current = undefined;
        closeFinder();
        await advance(id).catch(() => fill(sheet)); // the poll tries again, and says what is wrong
      });
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      say(`${failure}: ${error.message}`, "warning");
    } finally {
      isBusy = false;
      main.ariaBusy = null;
      showControls();
    }
  }

  /** @param {() => Promise<unknown>} job */
  function inTurn(job) {
    turn = turn.then(job, job);
    return turn;
  }

  function showControls() {
    controls.hidden = !current;
    undoButton.disabled = !steps.length;
  }

  /** @param {string | string[]} label */
  function save(label) {
    if (!current) return;
    const { id } = current;
    act("Not saved", async () => {
      await change("PUT", `${path}/ids`, id, { label });
      steps.push({ id, after, saved: true });
      return `Saved ${id} as ${[label].flat().join(", ") || "having no tags"}`;
    });
  }

  function skip() {
    act("Not skipped", async () => {
      if (current) steps.push({ id: current.id, after, saved: false });
      after = current?.cursor;
      return current ? `Skipped ${current.id}` : "";
    });
  }

  function undo() {
    const last = steps.at(-1);
    if (!last) return;
    const step = async () => {
      if (last.saved) await change("DELETE", `${path}/labels`, last.id);
      after = steps.pop()?.after;
      return last.saved ? `Took back the label of ${last.id}` : "";
    };
    act("Not undone", step, last.id);
  }

  async function forget() {
    if (!current || isBusy) return;
    const { id } = current;
    const text = "The row is erased, and nothing is learned from it. This cannot be undone.";
    if (!(await confirm(`Forget ${id}?`, text, "Forget"))) return;
    act("Not forgotten", () => change("DELETE", `${path}/ids`, id).then(() => `Forgot ${id}`));
  }

  /** What a key does now, if anything. @param {KeyboardEvent} event */
  function actionOf({ key, target, ctrlKey, metaKey, altKey }) {
    if (ctrlKey || metaKey || altKey) return key === "z" && !finder.value ? undo : undefined;
    if (finder.value) {
      return {
        ArrowDown: () => showMatches(highlighted + 1),
        ArrowUp: () => showMatches(highlighted - 1),
        Enter:
          target === finder
            ? () => matches.querySelectorAll("button")[highlighted]?.click()
            : undefined,
        Escape: closeFinder,
      }[key];
    }
    const name = current && target !== finder && offered[Number(key) - 1];
    if (name) return () => take(name);
    const takesEnter = target instanceof Element && target.matches("a, button:not([aria-pressed])");
    return {
      ArrowRight: skip,
      ArrowLeft: undo,
      Delete: forget,
      Escape: closeFinder,
      Enter: spec.multilabel && !takesEnter ? () => save([...tags]) : undefined,
      "/": () => finder.focus(),
    }[key];
  }

  /** @param {KeyboardEvent} event */
  function onKey(event) {
    if (event.isComposing || main.querySelector("dialog[open]")) return;
    const action = actionOf(event);
    if (action) {
      event.preventDefault();
      if (!event.repeat) action(); // a held key must not label rows that no one has read
    } else if (/^\S$/u.test(event.key) && !event.ctrlKey && !event.metaKey) finder.focus();
  }

  // Renews the reservation, or looks for a row. A row is never swapped under the reader's eyes.
  poll(3, () =>
    inTurn(async () => {
      if (!current) await advance();
      else if (!(await reserve({ id: current.id }))) {
        say("This row now has a label, or another reviewer. Skip it.", "warning");
      }
      showControls();
    }),
  );
  const release = () => reserve({ limit: 0 }).catch(() => {}); // it runs out by itself otherwise
  finder.oninput = () => showMatches();
  addEventListener("keydown", onKey, { signal });
  addEventListener("pagehide", release, { signal });
  signal.addEventListener("abort", () => inTurn(release));
}

/** Texts are shown in full, with the other fields in a line below them.
 * @param {Spec} spec @param {Queued} queued @param {Answer} answer @param {string[]} classes */
function rowCard(spec, { id, row, served_at }, answer, classes) {
  const [texts, others] = [h("div"), h("dl", "fields")];
  for (const [field, value] of Object.entries(row ?? {})) {
    const kind = spec.features[field]?.kind;
    const text = typeof value === "string" ? value : JSON.stringify(value);
    if (value === null || value === "") continue;
    if (kind === "text")
      texts.append(h("h3", "", field), marked(spec, answer, classes, field, text));
    else
      others.append(
        h("div", "", h("dt", "", field), h("dd", "", kind === "vector" ? "a vector" : text)),
      );
  }
  const when = served_at && hint(time(served_at));
  const lost = !row && hint("This row's fields were not kept. Look it up by its id.");
  return h("article", "card", h("div", "title", h("h2", "", id), when), texts, others, lost);
}
