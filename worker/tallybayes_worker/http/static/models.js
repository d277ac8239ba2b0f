// The list of models, and the overview of one.

import { call, request } from "./api.js";
import {
  address,
  bars,
  button,
  card,
  count,
  empty,
  figures,
  fill,
  h,
  hint,
  percent,
  ranked,
  time,
  warnings,
} from "./ui.js";

/** @import { ByClass, Model, Status } from "./api.js" */
/** @import { View } from "./ui.js" */

const PAGE = 50;
const MOST_BARS = 12;
const MOST_WORDS = 6; // for each class
const SMOOTHING = 5; // points in the moving average

/** @param {View} view */
export function listModels({ main, signal, poll }) {
  const value = new URLSearchParams(location.hash.slice(2)).get("search") ?? "";
  const search = h("input", {
    type: "search",
    ariaLabel: "Search",
    placeholder: "Search  /",
    value,
  });
  const [list, pages] = [h("div"), h("div", "buttons")];
  main.append(h("div", "title", h("h1", "", "Models"), search), list, pages);
  /** The last name on each earlier page. @type {string[]} */
  let earlier = [];
  let [last, calls] = ["", 0];

  const refresh = poll(5, async () => {
    const query = { search: search.value || undefined, limit: PAGE, after: earlier.at(-1) };
    const number = ++calls;
    const response = await request("", { query });
    /** @type {Listed[]} */
    const models = await response.json();
    if (number !== calls) return; // a later search has overtaken this one
    const [total, start] = [Number(response.headers.get("X-Total-Count")), earlier.length * PAGE];
    last = models.at(-1)?.model ?? "";
    fill(list, models.length ? table(models) : nothing(search.value));
    fill(
      pages,
      total > PAGE &&
        hint(`${count(start + 1)}–${count(start + models.length)} of ${count(total)}`),
      start > 0 && button("Previous", () => turn(earlier.slice(0, -1))),
      start + PAGE < total && button("Next", () => turn([...new Set([...earlier, last])])),
    );
  });
  /** @param {string[]} to */
  function turn(to) {
    earlier = to;
    refresh();
  }
  search.oninput = () => {
    history.replaceState(null, "", `#/?${new URLSearchParams({ search: search.value })}`);
    turn([]);
  };
  /** @param {KeyboardEvent} event */
  function onKey(event) {
    /** @type {HTMLElement[]} */
    const stops = [search, ...list.querySelectorAll("a")];
    const at = stops.indexOf(/** @type {HTMLElement} */ (event.target));
    const to = { "/": 0, ArrowDown: Math.max(at, 0) + 1, ArrowUp: at - 1 }[event.key];
    if (event.key === "Enter" && at === 0) stops[1]?.click();
    if (to === undefined) return;
    event.preventDefault();
    stops[to]?.focus();
  }
  addEventListener("keydown", onKey, { signal });
}

/** @param {string} search */
function nothing(search) {
  if (search) return empty("No model matches", "Try a shorter part of its name.");
  const command = "tallybayes create MODEL --from FILE --label COLUMN";
  return empty("No models yet", "Create one, and it appears here.", command);
}

/** @typedef {Status | {model: string, error: string}} Listed */

/** @param {Listed[]} models */
function table(models) {
  const [names = []] = models.flatMap((m) => ("error" in m ? [] : [Object.keys(figures(m))]));
  const titles = ["Model", ...names].map((text) => h("th", "", text));
  const rows = models.map((status) => {
    if ("error" in status)
      return h("tr", "", h("th", { scope: "row" }, status.model, h("p", "warning", status.error)));
    const link = h("a", { href: address(status.model) }, status.model);
    const cells = Object.entries(figures(status)).map(([title, text]) => h("td", { title }, text));
    return h("tr", "", h("th", { scope: "row" }, link, ...warnings(status)), ...cells);
  });
  return h("table", "card", h("thead", "", h("tr", "", ...titles)), h("tbody", "", ...rows));
}

/** @param {View} view @param {Model} model */
export function showModel({ main, poll }, { name, path }) {
  const [top, counts, learned, rejected] = [h("div"), h("div"), h("div"), h("div")];
  main.append(top, h("div", "pair columns", counts, learned), rejected);
  let [letters, events, inspected] = [10, -1, -1];

  // This loads the counters, so it is done seldom, and only if the model has changed.
  const inspect = poll(30, async () => {
    const at = events;
    if (at !== inspected) fill(learned, ...learnedCards(await call(`${path}/inspect?top=60`)));
    inspected = at;
  });
  const refresh = poll(3, async () => {
    /** @type {[Status, Accuracy, Dead]} */
    const [status, accuracy, dead] = await Promise.all([
      call(path),
      call(`${path}/accuracy`),
      call(`${path}/dead?limit=${letters}`),
    ]);
    const tiles = Object.entries(figures(status)).map(([title, text]) =>
      h("div", "", h("dt", "", title), h("dd", "", text)),
    );
    const advice = "Label rows under Review, or send a file of labelled ones.";
    const curve = status.events
      ? card(`Accuracy over the last ${count(accuracy.rows)} rows`, plot(accuracy))
      : empty("Nothing learned yet", advice, `tallybayes publish ${name} FILE`);
    fill(top, ...warnings(status), h("dl", "card figures", ...tiles), curve);
    fill(counts, ...(status.events ? countCards(status) : []));
    fill(rejected, unknownFields(status), deadLetters(dead, letters < 1000 && showOlder));
    events = status.events;
    if (inspected <= 0) inspect();
  });
  function showOlder() {
    letters *= 10;
    refresh();
  }
}

/** @typedef {{rows: number, points: {rows: number, accuracy: number}[]}} Accuracy
 * @param {Accuracy} accuracy */
function plot({ rows, points: parts }) {
  const points = parts.map((part, at) => {
    const recent = parts.slice(Math.max(at + 1 - SMOOTHING, 0), at + 1);
    return { ...part, accuracy: recent.reduce((sum, p) => sum + p.accuracy, 0) / recent.length };
  });
  if (points.length < 2) return hint("The plot appears once a few more rows are learned.");
  /** @param {string} tag @param {Record<string, string>} attributes */
  function draw(tag, attributes) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
    return element;
  }
  const floor = Math.min(0.8, Math.floor(Math.min(...points.map((p) => p.accuracy)) * 5) / 5);
  const x = (/** @type {number} */ n) => (100 * (n - points[0].rows)) / (rows - points[0].rows);
  const line = points
    .map((p) => `${x(p.rows)},${(100 * (1 - p.accuracy)) / (1 - floor)}`)
    .join(" ");
  const svg = draw("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  svg.ariaLabel = `From ${percent(points[0].accuracy)} to ${percent(points.at(-1)?.accuracy)}`;
  svg.append(
    draw("path", { d: "M0 0H100M0 50H100M0 100H100" }),
    draw("polygon", { points: `0,100 ${line} 100,100` }),
    draw("polyline", { points: line }),
  );
  const axis = (/** @type {string[]} */ texts) =>
    h("div", "", ...texts.map((t) => h("span", "", t)));
  const ticks = [1, (1 + floor) / 2, floor].map((share) => `${Math.round(share * 100)}%`);
  return h("figure", "plot", axis(ticks), svg, axis(["older", "moving average", "latest"]));
}

/** @param {[string, number][]} items @param {(n: number) => string} format @param {string} none */
function largest(items, format, none) {
  const rest = items.slice(MOST_BARS);
  const more = h("details", "", h("summary", "", `${count(rest.length)} more`));
  more.append(bars(rest, format, items[0]?.[1]));
  return items.length
    ? [bars(items.slice(0, MOST_BARS), format), !!rest.length && more]
    : [hint(none)];
}

/** @param {Status} status */
function countCards({ classes, confused, tags }) {
  if (tags && Object.keys(tags).length) {
    /** @type {[string, number][]} */
    const shares = Object.entries(tags).flatMap(([tag, { precision, recall }]) => [
      [`${tag} missed`, 1 - (recall ?? 1)],
      [`${tag} given wrongly`, 1 - (precision ?? 1)],
    ]);
    const worst = shares.filter(([, share]) => share).sort((a, b) => b[1] - a[1]);
    return [
      card("Tags", ...largest(ranked(classes), count, "None yet.")),
      card("Commonest mistakes", ...largest(worst, percent, "None among the latest rows.")),
    ];
  }
  /** @type {[string, number][]} */
  const mistakes = confused.map(({ label, answer, rows }) => [
    `${label} taken for ${answer}`,
    rows,
  ]);
  return [
    card("Classes", ...largest(ranked(classes), count, "None yet.")),
    card("Commonest mistakes", ...largest(mistakes, count, "None among the latest rows.")),
  ];
}

/** @param {{events: number, weights?: ByClass,
 *   features: Record<string, {telling?: {value: string, class: string, lift: number}[]}>}} inspection */
function learnedCards({ events, weights, features }) {
  const telling = Object.entries(features).flatMap(([field, { telling = [] }]) => {
    telling.sort((a, b) => b.lift - a.lift);
    const lines = [...Map.groupBy(telling, (item) => item.class)].flatMap(([name, items]) => [
      h("dt", "", name),
      h("dd", "", ...items.slice(0, MOST_WORDS).map(({ value }) => h("bdi", "chip", value))),
    ]);
    return lines.length ? [h("h3", "", field), h("dl", "words", ...lines)] : [];
  });
  const weighed = largest(
    ranked(weights),
    (n) => n.toFixed(2),
    "This kind of model has none to show.",
  );
  const cards = [
    card("Feature weights", ...weighed),
    card("Telling words and values", ...(telling.length ? telling : [hint("None yet.")])),
  ];
  return events ? cards : [];
}

/** @param {Status} status */
function unknownFields({ unknown_fields: fields }) {
  const lines = fields.map(({ name, count: rows, nearest }) => {
    const guess = nearest ? ` Did you mean ${nearest}?` : "";
    return h("li", "", h("code", "", name), hint(`Rows that had it: ${count(rows)}.${guess}`));
  });
  const none = hint("None: the spec knows every field that was sent.");
  return card("Unknown fields", lines.length ? h("ul", "lines", ...lines) : none);
}

/** @typedef {{count: number, rows: {at: string, reason: string, original: string}[]}} Dead
 * @param {Dead} dead @param {false | (() => void)} showOlder */
function deadLetters(dead, showOlder) {
  const lines = dead.rows.map(({ at, reason, original }) =>
    h("li", "", h("p", "", reason), hint(time(at)), h("pre", "", original)),
  );
  return card(
    `Dead letters${dead.count ? ` (${count(dead.count)})` : ""}`,
    lines.length ? h("ul", "lines", ...lines) : hint("None. A row that is rejected is kept here."),
    dead.count > lines.length && showOlder && button("Show older", showOlder),
  );
}
