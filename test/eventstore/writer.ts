import { randomUUID } from "node:crypto";
import { authorizationOf, exchange } from "./http.ts";

export interface Written {
  eventType: string;
  data: unknown;
  metadata?: unknown;
}

/** The other software: it writes streams and manages subscriptions, with none of lanebus's code. */
export class Writer {
  readonly #url: string;

  constructor(url: string) {
    this.#url = url;
  }

  async call(method: string, path: string, headers: Record<string, string> = {}, body?: string | Buffer) {
    const authorization = authorizationOf(this.#url);
    const answer = await exchange(this.#url, { method, path, body, headers: { authorization, ...headers } });
    if (answer.status >= 300 && answer.status !== 404)
      throw new Error(`${path}: ${answer.status} ${answer.statusText}`);
    return answer;
  }

  async append(stream: string, events: Written[], suffix = "") {
    const body = JSON.stringify(events.map((event) => ({ eventId: randomUUID(), ...event })));
    const headers = { "content-type": "application/vnd.eventstore.events+json" };
    await this.call("POST", `/streams/${encodeURIComponent(stream)}${suffix}`, headers, body);
  }

  /** One event, with its bytes left alone. */
  async appendRaw(stream: string, type: string, body: string | Buffer, mediaType = "application/octet-stream") {
    const headers = { "content-type": mediaType, "es-eventtype": type, "es-eventid": randomUUID() };
    await this.call("POST", `/streams/${encodeURIComponent(stream)}`, headers, body);
  }

  /** `targets` are written as "number@stream". */
  link(stream: string, targets: string[]) {
    return this.append(
      stream,
      targets.map((data) => ({ eventType: "$>", data })),
    );
  }

  truncate(stream: string, before: number) {
    return this.append(stream, [{ eventType: "$metadata", data: { $tb: before } }], "/metadata");
  }

  async deleteStream(stream: string, how: "soft" | "hard") {
    await this.call("DELETE", `/streams/${stream}`, { "es-harddelete": String(how === "hard") });
  }

  async subscribe(stream: string, name: string, config: object = {}) {
    const headers = { "content-type": "application/json" };
    await this.call("PUT", `/subscriptions/${stream}/${name}`, headers, JSON.stringify(config));
  }

  async info(stream: string, name: string) {
    const { status, body } = await this.call("GET", `/subscriptions/${stream}/${name}/info`, {
      accept: "application/json",
    });
    return status === 404 ? undefined : JSON.parse(body.toString());
  }

  /** Takes the next events, as another consumer would, and parks them. */
  async park(stream: string, name: string, count: number) {
    const accept = "application/vnd.eventstore.competingatom+json";
    const { body } = await this.call("GET", `/subscriptions/${stream}/${name}/${count}`, { accept });
    const { uri } = JSON.parse(body.toString()).links.find(
      ({ relation }: { relation: string }) => relation === "nackAll",
    );
    await this.call("POST", `/subscriptions/${stream}/${name}/nack${new URL(uri).search}&action=Park`);
  }

  /** The titles of a stream's events, oldest first. */
  async titles(stream: string): Promise<string[]> {
    const path = `/streams/${encodeURIComponent(stream)}/0/forward/1000`;
    const { status, body } = await this.call("GET", path, { accept: "application/vnd.eventstore.atom+json" });
    const entries = status === 404 ? [] : JSON.parse(body.toString()).entries;
    return entries.map(({ title }: { title: string }) => title).reverse();
  }
}
