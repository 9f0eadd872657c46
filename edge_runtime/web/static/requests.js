// Sends requests to the page's own server, with the secret from the page's address.

const DEFAULT_TIMEOUT_MS = 10000;
const accessKey = new URLSearchParams(location.search).get("key");

/** A failed request. `status` is the HTTP status, or 0 if the server is out of reach. */
export class RequestError extends Error {
  constructor(message, status, options) {
    super(message, options);
    this.status = status;
  }
}

function appendQuery(path, query) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  return parameters.size ? `${path}?${parameters}` : path;
}

/** Return the URL of `path`, with the secret in its query, for a link. */
export const buildUrl = (path, query = {}) => appendQuery(path, { ...query, key: accessKey });

/** Return the `response` to a request and its content, a Blob. Throw RequestError unless it succeeds. */
export async function fetchContent(path, options = {}) {
  const { method = "GET", query = {}, json, body, headers, timeout = DEFAULT_TIMEOUT_MS, signal } = options;
  let response;
  let content;
  try {
    response = await fetch(buildUrl(path, query), {
      method,
      headers: json === undefined ? headers : { "Content-Type": "application/json", ...headers },
      body: json === undefined ? body : JSON.stringify(json),
      signal: AbortSignal.any([signal, timeout && AbortSignal.timeout(timeout)].filter(Boolean)),
    });
    content = await response.blob();
  } catch (error) {
    signal?.throwIfAborted();
    throw new RequestError("spadmap does not answer.", 0, { cause: error });
  }
  if (!response.ok) throw new RequestError(await readErrorMessage(response, content), response.status);
  return { response, content };
}

/** Return the parsed JSON response to a request, or null if it is empty. */
export async function request(path, options) {
  const { content } = await fetchContent(path, options);
  return content.size ? JSON.parse(await content.text()) : null;
}

async function readErrorMessage(response, content) {
  const text = await content.text();
  if (!content.type.startsWith("application/json")) return `${response.status} ${response.statusText}`;
  const { detail } = JSON.parse(text);
  // FastAPI gives a list for invalid parameters.
  return Array.isArray(detail) ? detail.map(({ loc, msg }) => `${loc.at(-1)}: ${msg}`).join("; ") : String(detail);
}
