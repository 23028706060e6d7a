import type { Msg } from "@nats-io/transport-node";
import { LanebusError } from "../../../errors.ts";
import { unavailable } from "../../../port/errors.ts";
import { newToken } from "../../../support/token.ts";
import { keepsChains } from "../compat.ts";
import { Header } from "../storage/names.ts";
import type { Streams } from "../storage/streams.ts";
import type { Message, PublishResult } from "./writer.ts";

/** As `Connection.appendRun`. Each message has an id. */
export async function writeRun(streams: Streams, messages: readonly Message[]): Promise<number> {
  if (streams.isStandalone && keepsChains(streams.session)) return writeChain(streams, messages);
  return streams.allowsAtomic ? writeAtomic(streams, messages) : 0;
}

/**
 * Each message is stored only straight after the one before it, so another publisher's can break the chain. Never
 * for a cluster: on 2.15, a replicated stream takes that refusal for a write error, and stores nothing more.
 */
async function writeChain({ writer }: Streams, messages: readonly Message[]): Promise<number> {
  let last: string | undefined;
  for (const { headers } of messages) {
    if (last) headers?.append(Header.expectedLastId, last);
    last = headers?.get(Header.messageId);
  }
  return countStored(await writer.write(messages));
}

async function writeAtomic(streams: Streams, messages: readonly Message[]): Promise<number> {
  const { session, writer } = streams;
  if (session.outage) throw session.outage;
  const id = newToken();
  for (const [index, { headers }] of messages.entries()) {
    headers?.append(Header.batchId, id);
    headers?.append(Header.batchSequence, String(index + 1));
  }
  const commit = messages.at(-1) as Message;
  commit.headers?.append(Header.batchCommit, "1");
  // The commit is refused unless all of these have arrived, so they need no answers.
  for (const { subject, body, headers } of messages.slice(0, -1))
    session.nc.publish(subject, Buffer.from(body), { headers });
  const results = await writer.write([commit]);
  if (countStored(results) === 0) return 0;
  if ((results[0] as Msg).json<{ count?: number }>().count === messages.length) return messages.length;
  // An older server takes or refuses each message by itself, so its answer says nothing of the others.
  streams.hasIgnoredBatch = true;
  throw unavailable("The event stream is led by a NATS server that has no atomic batches");
}

function countStored(results: readonly PublishResult[]): number {
  const errors = results.filter((result) => result instanceof LanebusError);
  const doubt = errors.find(({ code }) => code === "UNAVAILABLE");
  if (doubt) throw doubt;
  return errors[0] ? results.indexOf(errors[0]) : results.length;
}
