import { setTimeout as sleep } from "node:timers/promises";
import type { Connection, Outgoing, Transport } from "../../src/index.ts";

export type Append = (batch: readonly Outgoing[], real: Connection) => ReturnType<Connection["append"]>;

/** A transport whose appends go through `append`, with `changes` to its connection. It has no runs unless they add them. */
export function tap(transport: Transport, append: Append, changes: Partial<Connection> = {}): Transport {
  return {
    ...transport,
    async open(settings) {
      const real = await transport.open(settings);
      const own: Partial<Connection> = { appendRun: undefined, ...changes, append: (batch) => append(batch, real) };
      return new Proxy(real, {
        get(_, name: keyof Connection) {
          const value = name in own ? own[name] : real[name];
          return typeof value === "function" ? value.bind(real) : value;
        },
      });
    },
  };
}

/** However fast the machine, a round then has time for only a part of a busy key's rows. */
export const slowly: Append = (batch, real) => sleep(5).then(() => real.append(batch));

export const eventIn = ({ body }: Outgoing): { id: string; data: { key: string; n: number } } =>
  JSON.parse(body as string);

/** For a bus that only writes to the outbox. */
export const noBroker: Transport = { name: "absent", open: () => Promise.reject(new Error("no route")) };

/** The same, for rows that a bus on `transport` is to relay. */
export const unreachable = (transport: Transport): Transport => ({ ...transport, ...noBroker });
