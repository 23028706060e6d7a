/** The events in the fixtures of format 1. `record.ts` stored them, and the test expects them back. */
export interface Sample {
  id: string;
  type: string;
  key: string | undefined;
  version: number | undefined;
  data: unknown;
  metadata: Record<string, unknown>;
}

export const BROKERS = ["nats", "rabbitmq", "postgres"] as const;
export type BrokerName = (typeof BROKERS)[number];

/** The three share one database, as their store. */
export const namespaceOn = (broker: BrokerName) => `Shop.${broker}`;
export const fixture = (name: string) => new URL(`./fixtures/1/${name}`, import.meta.url);

export const SERVICE = "checkout";
export const PARTITIONS = 2;
/** Takes two rungs of RabbitMQ's ladder, and outlasts the dump. */
export const DELAY = 4096 + 512;

function sample(id: string, key?: string, version?: number, type = "order.changed"): Sample {
  return { id, type, key, version, data: { of: id, items: [1.5, null, "größe 😀"] }, metadata: { user: `u-${id}` } };
}

/** Keys "a" and "b" share a partition, so its checkpoint lists a2 and a3 as pending, behind the settled b2. */
export const settled = [sample("a1", "a", 1), sample("b1", "b", 1), sample("b2", "b", 2), sample("loose-settled")];
export const retrying = [sample("a2", "a", 2), sample("loose-retrying")];
export const behindRetry = sample("a3", "a", 3);
export const dead = [sample("dead-keyed", "c", 1), sample("dead-loose")];
/** A dead letter that was replayed, and not yet handled. */
export const replayed = sample("replayed", "d", 1);
/** Published before "orders" was bound to its type. */
export const unheard = sample("refund-early", "r", 1, "refund:issued");
export const backlog = [
  sample("a4", "a", 4),
  sample("b3", "b", 3),
  sample("g1", "größe", 1),
  sample("g2", "größe", 2, "refund:issued"),
  sample("loose-waiting"),
];
/** Sent to "orders" alone. */
export const sent = sample("sent", "s", 1);
export const fallenDue = sample("fallen-due", "f", 1);
export const delayed = [sample("delayed-keyed", "e", 1), sample("delayed-loose")];
/** The inbox of "billing" holds the first, which is in its backlog again. */
export const payments = [sample("p1", "p", 1, "payment.taken"), sample("p2", "p", 2, "payment.taken")];
export const outbox = [sample("b4", "b", 4), sample("b5", "b", 5), sample("outbox-loose")];
export const outboxDelayed = sample("outbox-delayed", "o", 1);
/** Sent through the outbox to "returns", before there was such a group. */
export const refused = sample("refused", "x", 1);

/** On the NATS server that recorded it, the second was too large for one message with its note. */
export const unreadable = [Buffer.from([0x7b, 0xff, 0xfe, 0x00, 0xc3, 0x28]), Buffer.from("not JSON ".repeat(420))];
