import type { MsgHdrs } from "@nats-io/transport-node";
import { Header, type Names } from "./names.ts";
import type { Streams } from "./streams.ts";

/** `storedAt` is the message's time in the delayed stream. */
export function dueOf(storedAt: number, headers: MsgHdrs | undefined): number {
  return storedAt + Math.max(0, Number(headers?.get(Header.delay)) || 0);
}

/** One by one, since a purge would make the forwarder's consumer skip the others. */
export async function dropDelayed(names: Names, streams: Streams, group: string): Promise<void> {
  const isAddressed = (subject: string): boolean => names.addressOf(subject).to === group;
  const counts = async (): Promise<[subject: string, count: number][]> =>
    Object.entries((await streams.info("delayed", ">")).state.subjects ?? {}).filter(([name]) => isAddressed(name));
  const drop = async (filter: string, count: number): Promise<void> => {
    for (let seq = 1, left = count; left > 0; ) {
      const message = await streams.get("delayed", { seq, next_by_subj: filter });
      if (!message) return;
      seq = message.seq + 1;
      if (!isAddressed(message.subject)) continue;
      await streams.delete("delayed", message.seq);
      left--;
    }
  };
  await Promise.all((await counts()).map(([subject, count]) => drop(subject, count)));
  // See `Streams.filtersCanMiss`.
  const missed = (await counts()).reduce((sum, [, count]) => sum + count, 0);
  await drop(">", missed);
}
