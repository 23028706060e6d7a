/** Reads and deletes from the stream of delayed events. */
import type { StoredMsg } from "@nats-io/jetstream";
import type { MsgHdrs } from "@nats-io/transport-node";
import type { BrokerClock } from "../../../kit/broker-clock.ts";
import { Header } from "../storage/names.ts";
import type { Streams } from "../storage/streams.ts";

/** The time that due times are in. No step of the server's clock moves it. */
export function steadyNow(clock: BrokerClock): number {
  return clock.now() - clock.stepped;
}

/** `storedAt` is the message's time in the delayed stream. */
export function dueOf(clock: BrokerClock, storedAt: number, headers: MsgHdrs | undefined): number {
  return clock.restate(storedAt) - clock.stepped + (Number(headers?.get(Header.delay)) || 0);
}

/** The messages after a sequence. Any `filter` but ">" can miss some: see `filtersCanMiss`. */
export async function* walkDelayed(streams: Streams, after: number, filter = ">"): AsyncGenerator<StoredMsg> {
  for (let seq = after + 1; ; ) {
    const message = await streams.get("delayed", { seq, next_by_subj: filter });
    if (!message) return;
    yield message;
    seq = message.seq + 1;
  }
}

/** One by one, since a purge would make the forwarder's consumer skip the others. */
export async function dropDelayed(streams: Streams, group: string): Promise<void> {
  const isAddressed = (subject: string): boolean => streams.names.addressOf(subject).to === group;
  const counts = async (): Promise<[subject: string, count: number][]> =>
    Object.entries((await streams.info("delayed", ">")).state.subjects ?? {}).filter(([name]) => isAddressed(name));
  const drop = async (filter: string, count: number): Promise<void> => {
    let left = count;
    for await (const { subject, seq } of walkDelayed(streams, 0, filter)) {
      if (!isAddressed(subject)) continue;
      await streams.delete("delayed", seq);
      if (--left === 0) return;
    }
  };
  await Promise.all((await counts()).map(([subject, count]) => drop(subject, count)));
  const missed = (await counts()).reduce((sum, [, count]) => sum + count, 0);
  if (missed > 0) await drop(">", missed);
}
