// Try it: type a row, and see the answer and why.

import { ApiError, predict } from "./api.js";
import { bars, card, empty, fill, h, hint, lead, marked, percent, ranked } from "./ui.js";

/** @import { Answer, ByClass, Model, Spec } from "./api.js" */
/** @import { View } from "./ui.js" */

const TYPING_MS = 200;

/** @param {View} view @param {Model} model */
export function tryIt({ main, poll }, model) {
  const features = Object.entries(model.spec.features).filter(([, { enabled }]) => enabled);
  const inputs = features.map(([name, { kind }]) =>
    h(kind === "text" ? "textarea" : "input", { name, dir: "auto", autocomplete: "off" }),
  );
  const labels = features.map(([name, { kind }], at) =>
    h("label", "", name, h("span", "muted", kind), inputs[at]),
  );
  const result = h("div", { ariaLive: "polite" });
  const form = card("A row", ...labels, hint("Any field may stay empty. Nothing is recorded."));
  main.append(h("div", "pair", form, result));
  inputs[0]?.focus();

  let [timer, calls] = [0, 0];
  const ask = poll(0, async () => {
    const number = ++calls;
    const given = inputs.filter(({ value }) => value.trim());
    const row = Object.fromEntries(given.map(({ name, value }) => [name, value]));
    if (!given.length) return fill(result, empty("Type a row", "The answer appears as you type."));
    try {
      const answer = await predict(model, row);
      if (number === calls) fill(result, ...explain(model.spec, row, answer));
    } catch (error) {
      if (number !== calls) return;
      const isBadRow = error instanceof ApiError && error.status === 422;
      fill(result, isBadRow && h("p", "warning", error.message));
      if (!isBadRow) throw error;
    }
  });
  form.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(ask, TYPING_MS);
  };
}

/** @param {Spec} spec @param {Record<string, string>} row @param {Answer} answer */
function explain(spec, row, answer) {
  const likeliest = ranked(answer.probabilities).slice(0, 5);
  if (!likeliest.length) return [empty("No answer yet", "Label some rows under Review first.")];
  const said = answer.labels ? answer.labels.join(", ") || "No tags" : answer.label;
  const verdict = card(
    "Answer",
    h("p", "verdict", h("bdi", "", said), h("span", `chip ${answer.status}`, answer.status)),
    bars(likeliest, percent, 1),
    !!answer.ignored?.length && hint(`Not seen before, so ignored: ${answer.ignored.join(", ")}`),
  );
  // The answer need not be the likeliest class: a model with `positive` has a threshold.
  const two = [...new Set([answer.label ?? likeliest[0][0], ...likeliest.map(([c]) => c)])].slice(
    0,
    2,
  );
  if (!answer.explanation || (two.length < 2 && !spec.multilabel)) return [verdict];
  const { prior, features, tokens } = answer.explanation;
  const pull = (/** @type {ByClass} */ term) => lead(spec, term, two[0], two);
  const terms = Object.entries({ ...features, "(the prior)": prior });
  const why = card(
    spec.multilabel ? `For and against ${two[0]}` : `Why ${two[0]}, and not ${two[1]}`,
    ...Object.keys(tokens).map((field) =>
      marked(spec, answer, spec.multilabel ? [two[0]] : two, field, row[field]),
    ),
    bars(
      terms.map(([name, term]) => [name, pull(term)]),
      (n) => n.toLocaleString("en", { signDisplay: "exceptZero", maximumFractionDigits: 2 }),
    ),
    hint(`Log odds: a part above zero speaks for ${two[0]}.`),
  );
  return [verdict, why];
}
