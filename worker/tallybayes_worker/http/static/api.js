// The documented routes, and the token that goes with each call.

/**
 * @typedef {Record<string, unknown>} Row
 * @typedef {Record<string, number>} ByClass
 * @typedef {{label: string, id_field: string | null, classes: string[] | null,
 *   case_sensitive: boolean, multilabel?: boolean,
 *   features: Record<string, {kind: string, enabled: boolean}>}} Spec
 * @typedef {{model: string, events: number, classes: ByClass, rolling_accuracy: number | null,
 *   micro_f1?: number | null, precision: number | null, coverage: number | null,
 *   review_waiting: number | null, unread: number, pending: number, trainers: number,
 *   tags?: Record<string, {precision: number | null, recall: number | null}> | null,
 *   parent_problem: string | null,
 *   paused: Record<string, string>, confused: {label: string, answer: string, rows: number}[],
 *   unknown_fields: {name: string, count: number, nearest: string | null}[]}} Status
 * @typedef {{prior: ByClass, features: Record<string, ByClass>,
 *   tokens: Record<string, Record<string, ByClass>>}} Explanation
 * @typedef {{status: string, label?: string | null, labels?: string[], probabilities?: ByClass,
 *   ignored?: string[], explanation?: Explanation}} Answer
 * @typedef {{name: string, path: string, spec: Spec}} Model
 * @typedef {{method?: string, query?: Record<string, string | number | undefined>, body?: unknown,
 *   timeout?: number, keepalive?: boolean}} Options
 */

/** What to do next, by HTTP status. 0 stands for no response. @type {Record<number, string>} */
const ADVICE = {
  0: "Check that tallybayes serve is running.",
  503: "Check that Redis is running.",
  504: "Check that tallybayes serve is running for this model.",
};

export class ApiError extends Error {
  /** @param {number} status @param {string} cause */
  constructor(status, cause) {
    super(`${cause}. ${ADVICE[status] ?? ""}`.trim());
    this.status = status;
  }
}

/** The token lasts as long as the tab. */
export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (/** @type {string} */ value) => sessionStorage.setItem("token", value),
};

/** @param {string} path under /v1/models @param {Options} options */
export async function request(path, { query = {}, body, timeout = 30_000, ...rest } = {}) {
  const url = new URL(`v1/models${path}`, document.baseURI);
  for (const [name, value] of Object.entries(query)) {
    if (value !== undefined) url.searchParams.set(name, String(value));
  }
  const response = await fetch(url, {
    ...rest,
    headers: token.get() ? { Authorization: `Bearer ${token.get()}` } : {},
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(timeout),
    cache: "no-store",
  }).catch(() => {
    throw new ApiError(0, "The server does not respond");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, error ?? `The server responded with ${response.status}`);
}

/** @param {string} path @param {Options} [options] */
export const call = async (path, options) => (await request(path, options)).json();

/** An explained answer, of which nothing is recorded.
 * @param {Model} model @param {Row} row @param {number} [timeout] @returns {Promise<Answer>} */
export const predict = ({ path }, row, timeout) =>
  call(`${path}/predict`, { method: "POST", query: { keep: 0, explain: 1 }, body: row, timeout });

/** Returns only once a trainer has stored the change.
 * @param {string} method @param {string} path @param {string} id @param {unknown} [body] */
export async function change(method, path, id, body) {
  const { rejected, incomplete } = await call(path, { method, query: { id, wait: 1 }, body });
  if (rejected.length) throw new ApiError(422, rejected[0].reason);
  if (incomplete) throw new ApiError(422, "It may have been rejected; send it again");
}
