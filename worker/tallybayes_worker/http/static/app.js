// The frame round every view: addresses, the token, and trying again after a failure.

import { ApiError, call, token } from "./api.js";
import { listModels, showModel } from "./models.js";
import { review } from "./review.js";
import { tryIt } from "./try.js";
import { address, empty, fill, h, hint } from "./ui.js";

/** @import { Poll } from "./ui.js" */

const TABS = [
  { suffix: "", title: "Overview", show: showModel },
  { suffix: "/review", title: "Review", show: review },
  { suffix: "/try", title: "Try it", show: tryIt },
];
const RETRY_SECONDS = 2;
let leaving = new AbortController();

function route() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const [, encoded, suffix = ""] = location.hash.match(/^#\/models\/([^/]+)(.*)/) ?? [];
  const name = new URLSearchParams(`name=${encoded ?? ""}`).get("name") ?? "";
  const tab = TABS.find((each) => each.suffix === suffix) ?? TABS[0];
  const banner = h("div", { className: "banner", role: "alert" });
  const main = h("main", { tabIndex: -1 });
  document.title = `${name ? `${name} · ${tab.title}` : "Models"} · tallybayes`;
  document.body.replaceChildren(header(name, tab), banner, main);
  main.focus({ preventScroll: true });

  /** @type {Map<unknown, string>} */
  const failures = new Map();
  /** Runs a job now, and again while the view is open and seen. Returns a way to run it at once.
   * @type {Poll} */
  function poll(seconds, job) {
    let timer = 0;
    async function run() {
      if (signal.aborted) return;
      try {
        await job();
        failures.delete(job);
      } catch (error) {
        if (!(error instanceof ApiError)) throw error;
        if (signal.aborted) return;
        if (error.status === 401 || error.status === 403) return askForToken(main, error);
        const missing = `There is no model named ${name}. Choose one under Models.`;
        failures.set(job, error.status === 404 ? missing : `${error.message} Trying again…`);
      }
      fill(banner, [...failures.values()][0]);
      clearTimeout(timer);
      const wait = failures.has(job) ? RETRY_SECONDS : seconds;
      if (wait) timer = setTimeout(() => document.hidden || run(), wait * 1000);
    }
    const resume = () => !document.hidden && (seconds || failures.has(job)) && run();
    document.addEventListener("visibilitychange", resume, { signal });
    run();
    return run;
  }

  if (!name) return listModels({ main, signal, poll });
  const path = `/${encodeURIComponent(name)}`;
  poll(0, async () => {
    const spec = await call(`${path}/spec`);
    if (!signal.aborted) tab.show({ main, signal, poll }, { name, path, spec });
  });
}

/** @param {string} name @param {typeof TABS[0]} current */
function header(name, current) {
  const home = h(
    "a",
    { href: "#/" },
    h("img", { src: "static/icon.svg", alt: "" }),
    name ? "Models" : "tallybayes",
  );
  if (!name) return h("header", "", home);
  const tabs = TABS.map((tab) => {
    const ariaCurrent = tab === current ? "page" : null;
    return h("a", { href: address(name, tab.suffix), ariaCurrent }, tab.title);
  });
  return h("header", "", home, h("h1", "", name), h("nav", "", ...tabs));
}

/** @param {HTMLElement} main @param {ApiError} error */
function askForToken(main, error) {
  leaving.abort();
  const input = h("input", { type: "password", ariaLabel: "Token", pattern: " *[!-~]+ *" });
  const form = h(
    "form",
    "token",
    empty("Enter a token", "Use the value of TALLYBAYES_HTTP_REVIEW_TOKEN, or the admin token."),
    h("div", "buttons", input, h("button", "primary", "Continue")),
    token.get() || error.status === 403
      ? h("p", { className: "warning", role: "alert" }, `Refused: ${error.message}`)
      : hint("This tab keeps it until you close it."),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    route();
  };
  main.replaceChildren(form);
  input.focus();
}

addEventListener("hashchange", route);
addEventListener("pageshow", route);
