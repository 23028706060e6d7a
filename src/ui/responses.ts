import { type ErrorCode, LanebusError } from "../index.ts";
import { redact } from "../support/describe.ts";
import type { Refusal } from "./protocol.ts";

const ALWAYS = {
  "cache-control": "no-store, no-transform",
  "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
  "referrer-policy": "same-origin",
  "x-content-type-options": "nosniff",
};

/** Any other code is the broker's trouble, not the caller's. */
const STATUSES: Partial<Record<ErrorCode, number>> = {
  INVALID_OPTION: 400,
  INVALID_NAME: 400,
  INVALID_KEY: 400,
  UNKNOWN_GROUP: 404,
  UNKNOWN_NAMESPACE: 404,
  INVALID_STATE: 409,
  UNSUPPORTED: 501,
};

type Fields = Record<string, string>;

export function respond(status: number, body: string | ReadableStream<Uint8Array>, headers: Fields): Response {
  return new Response(body, { status, headers: { ...ALWAYS, ...headers } });
}

export function json(value: unknown, status = 200, headers: Fields = {}): Response {
  return respond(status, JSON.stringify(value), { "content-type": "application/json", ...headers });
}

export function refuse(status: number, message: string, headers?: Fields): Response {
  return json({ message } satisfies Refusal, status, headers);
}

/** As `refuse`, where a person may be asking for the page, and would be shown the JSON. */
export function turnAway(request: Request, status: number, message: string, headers?: Fields): Response {
  if (!request.headers.get("accept")?.includes("text/html")) return refuse(status, message, headers);
  const html = `<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>lanebus</title>
<h1>The lanebus dashboard</h1>
<p>${message.replace(/[&<]/g, (mark) => `&#${mark.charCodeAt(0)};`)}</p>
`;
  return respond(status, html, { "content-type": "text/html; charset=utf-8", ...headers });
}

export function failureResponse(error: unknown): Response {
  if (!(error instanceof LanebusError)) throw error;
  return refuse(STATUSES[error.code] ?? 503, redact(error.message));
}
