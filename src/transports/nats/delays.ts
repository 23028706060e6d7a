import type { MsgHdrs } from "@nats-io/transport-node";
import { Header, type Names } from "./names.ts";
import type { Streams } from "./streams.ts";

/** `storedAt` is the message's time in the delayed stream. */
export function dueOf(storedAt: number, headers: MsgHdrs | undefined): number {
  return storedAt + Math.max(0, Number(headers?.get(Header.delay)) || 0);
}

/** One by one, since a purge would make the forwarder's consumer skip the others. */
export async function dropDelayed(names: Names, streams: Streams, group: string): Promise<void> {
  const { state } = await streams.info("delayed", ">");
  const subjects = Object.keys(state.subjects ?? {}).filter((subject) => names.addressOf(subject).to === group);
  const empty = async (subject: string): Promise<void> => {
    for (let seq = 1; ; ) {
      const message = await streams.get("delayed", { seq, next_by_subj: subject });
      if (!message) return;
      await streams.delete("delayed", message.seq);
      seq = message.seq + 1;
    }
  };
  await Promise.all(subjects.map(empty));
}
