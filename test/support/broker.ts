import type { Transport } from "../../src/index.ts";

/** A private broker on loopback, which the failure scenarios can do harm to. */
export interface Broker {
  /** For `fromUrl`. Replace its port to go through a proxy. */
  readonly url: string;
  /** 0 for a file, on which the scenarios of links are skipped. */
  readonly port: number;
  /** For a broker that its clients lock: runs `action` while none has the lock. */
  betweenWrites?(action: () => void): Promise<void>;
  transport(url?: string): Transport;
  /** Keeps the data. */
  stop(how: "clean" | "kill"): Promise<void>;
  /** On the same port, with the same data. Resolves when it takes clients. */
  start(): Promise<void>;
  /** Stops it, and deletes its data. */
  dispose(): Promise<void>;
  /** Stores bytes with the broker's own client, where an event of `type` would be. Undefined is the shared route. */
  inject(namespace: string, type: string, partition: number | undefined, body: Uint8Array): Promise<void>;
  /** Clients and consumers, where the broker can count them. */
  census(namespace: string): Promise<{ connections: number; consumers: number }>;
  /** The names of the namespace's lasting streams, queues or tables, where the broker can list them. */
  resources?(namespace: string): Promise<string[]>;
  /** Deletes a queue or durable consumer of the group behind its back. Absent if the broker has none. */
  deleteQueue?(namespace: string, group: string): Promise<void>;
  /** Makes the broker refuse or block publishes, until the returned function is called. Absent if it cannot. */
  raiseAlarm?(namespace: string): Promise<() => Promise<void>>;
}
