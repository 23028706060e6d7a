import type { IncomingMessage, ServerResponse } from "node:http";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { ignore } from "../support/async.ts";
import type { DashboardHandler } from "./handler.ts";
import { refuse, turnAway } from "./responses.ts";

const FAILED = "The dashboard failed. See the server's log.";

/** Errors from `authorize` go to `next` where there is one, and otherwise to the console. */
export type NodeListener = (
  request: IncomingMessage,
  response: ServerResponse,
  next?: (error: unknown) => void,
) => void;

/** Undefined for what fetch cannot express, such as a malformed Host. */
function requestOf(incoming: IncomingMessage, signal: AbortSignal): Request | undefined {
  const { method, headers, socket } = incoming;
  // Express takes the mount path out of `url`.
  const path = "originalUrl" in incoming ? incoming.originalUrl : incoming.url;
  const fields = Object.entries(headers).filter(([name]) => !name.startsWith(":"));
  try {
    const { origin } = new URL(
      `${"encrypted" in socket ? "https" : "http"}://${headers.host ?? headers[":authority"]}`,
    );
    const pairs = fields.map(([name, value]): [string, string] => [name, String(value)]);
    return new Request(`${origin}${path}`, { method, headers: pairs, signal });
  } catch {
    return undefined;
  }
}

async function send({ status, headers, body }: Response, outgoing: ServerResponse): Promise<void> {
  outgoing.statusCode = status;
  for (const [name, value] of headers) {
    if (name === "set-cookie") outgoing.appendHeader(name, value);
    else outgoing.setHeader(name, value);
  }
  // The only failure here is a reader that has left.
  if (body) await pipeline(Readable.fromWeb(body), outgoing).catch(ignore);
  else outgoing.end();
}

/** Adapts the dashboard to node:http, Express, Connect and the like. It passes no request body on. */
export function toNodeListener(handler: DashboardHandler): NodeListener {
  return async (incoming, outgoing, next) => {
    const closed = new AbortController();
    outgoing.once("close", () => closed.abort());
    const request = requestOf(incoming, closed.signal);
    try {
      await send(request ? await handler(request) : refuse(400, "The request is malformed."), outgoing);
    } catch (error) {
      if (next) return next(error);
      console.error(error);
      if (outgoing.headersSent) outgoing.destroy();
      else await send(request ? turnAway(request, 500, FAILED) : refuse(500, FAILED), outgoing);
    }
  };
}
