import type { Body, ExternalMessage } from "../../../port/transport.ts";
import { readHeaders, uncheckedHeaders } from "../client/internals.ts";
import { NatsEntry, type NatsMessage, type Received, rawMessage, type Stamp } from "../consume/entry.ts";
import { Header } from "../storage/names.ts";

interface Origin {
  subject: string;
  seq: number;
  /** Each one's values, joined. */
  headers: Record<string, string>;
  /** The headers that have several values. */
  lists?: [string, string[]][];
}

export class ExternalEntry extends NatsEntry {
  readonly external: ExternalMessage;

  constructor(message: Received, stamp: Stamp, base: number, stream: string) {
    const { subject } = message;
    super(message, stamp, base, { route: 0, to: undefined, type: subject });
    const all = [...(readHeaders(message) ?? [])];
    const headers = Object.fromEntries(all.map(([name, values]) => [name, values.join(", ")]));
    this.external = {
      id: headers[Header.messageId] || `${stream}:${stamp.sequence}`,
      metadata: headers,
      origin(): string {
        const lists = all.filter(([, values]) => values.length > 1);
        return JSON.stringify({ subject, seq: stamp.sequence, headers, lists } satisfies Origin);
      },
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
