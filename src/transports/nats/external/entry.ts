import type { Body, ExternalMessage } from "../../../port/transport.ts";
import { uncheckedHeaders } from "../client/internals.ts";
import {
  joinedHeaders,
  NatsEntry,
  type NatsMessage,
  type Origin,
  type Received,
  rawMessage,
  type Stamp,
} from "../consume/entry.ts";
import { Header } from "../storage/names.ts";

export class ExternalEntry extends NatsEntry {
  readonly external: ExternalMessage;

  constructor(message: Received, stamp: Stamp, base: number, stream: string) {
    const { subject } = message;
    super(message, stamp, base, { route: 0, to: undefined, type: subject });
    const headers = joinedHeaders(message);
    this.external = {
      id: headers[Header.messageId] || `${stream}:${stamp.sequence}`,
      metadata: headers,
      origin: () => this.origin(),
    };
  }
}

export function reviveMessage(origin: string, body: Body): NatsMessage {
  const { subject, seq, headers: joined, lists } = JSON.parse(origin) as Origin;
  const several = new Map(lists);
  const headers = uncheckedHeaders(
    Object.entries(joined).flatMap(([name, text]) =>
      (several.get(name) ?? [text]).map((value) => [name, value] as const),
    ),
  );
  return rawMessage({ subject, data: Buffer.from(body), headers }, seq);
}
