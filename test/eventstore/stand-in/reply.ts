import type { Version } from "./later.ts";

export interface Reply {
  status: number;
  statusText: string;
  headers?: Record<string, string>;
  body?: string | Buffer;
}

export function bare(status: number, statusText: string, headers?: Record<string, string>): Reply {
  return { status, statusText, headers };
}

export function json(value: unknown, type = "application/json", headers: Record<string, string> = {}): Reply {
  const body = JSON.stringify(value).replaceAll(`":${2 ** 63}`, `":${2n ** 63n - 1n}`);
  return { status: 200, statusText: "OK", headers: { "content-type": `${type}; charset=utf-8`, ...headers }, body };
}

export const NOT_FOUND = bare(404, "Not Found");
export const UUID = /^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$/i;

export function encode(name: string) {
  return encodeURIComponent(name).replace(/[!'()*]/g, (mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`);
}

export interface Request {
  version: Version;
  method: string;
  /** The path's segments after the first. */
  parts: string[];
  query: URLSearchParams;
  headers: Record<string, string | undefined>;
  body: Buffer;
  /** Where the answer's links point. */
  base: string;
  /** Keeps the request open for `ms`, or until the function that `listen` is given is called. */
  hold(ms: number, listen?: (wake: () => void) => () => void): Promise<void>;
}
