/** Copies streams out of a server and into another, with the official client alone. */
import type { Consumer, ConsumerConfig, JetStreamManager, StreamConfig } from "@nats-io/jetstream";
import { headers as newHeaders } from "@nats-io/transport-node";
import { withClient } from "../support/nats-broker.ts";
import { type Bytes, fromBytes, toBytes } from "./bytes.ts";

interface StreamDump {
  config: Partial<StreamConfig> & { name: string };
  messages: { seq: number; subject: string; headers: Record<string, string>; body: Bytes }[];
  /** Each has acked these sequences of the stream. */
  consumers: { config: Partial<ConsumerConfig>; acked: number[] }[];
}

/** Those that lanebus sets. The rest are one server version's defaults. */
const STREAM_SETTINGS =
  /^(name|description|subjects|retention|discard|storage|max_msgs_per_subject|max_bytes|duplicate_window)$/;
const CONSUMER_SETTINGS =
  /^(durable_name|deliver_policy|opt_start_seq|filter_subject|ack_policy|ack_wait|max_ack_pending|max_waiting)$/;

function pick<T extends object>(config: T, names: RegExp) {
  return Object.fromEntries(Object.entries(config).filter(([name]) => names.test(name))) as T;
}

async function messagesOf(jsm: JetStreamManager, stream: string) {
  const messages: StreamDump["messages"] = [];
  const { first_seq, last_seq } = (await jsm.streams.info(stream)).state;
  for (let seq = first_seq || 1; seq <= last_seq; seq++) {
    const message = await jsm.streams.getMessage(stream, { seq });
    if (!message) continue;
    // An expectation was a condition of the write, and would refuse the copy.
    const names = message.header.keys().filter((name) => !name.startsWith("Nats-Expected"));
    const headers = Object.fromEntries(names.map((name) => [name, message.header.get(name)]));
    messages.push({ seq, subject: message.subject, headers, body: fromBytes(message.data) });
  }
  return messages;
}

/** The server does not list a consumer's acks, so this sees what it still has to give. */
async function owedBy(consumer: Consumer) {
  const owed = new Set<number>();
  for await (const { seq } of await consumer.fetch({ max_messages: 1000, expires: 1000 })) owed.add(seq);
  return owed;
}

export function dumpNats(url: string) {
  return withClient(url, async (jsm) => {
    const streams: StreamDump[] = [];
    for (const { config } of await jsm.streams.list().next()) {
      const messages = await messagesOf(jsm, config.name);
      const consumers: StreamDump["consumers"] = [];
      for (const info of await jsm.consumers.list(config.name).next()) {
        if (!info.config.durable_name) continue;
        // A work queue holds only what is not acked.
        const delivered = config.retention === "workqueue" ? 0 : info.delivered.stream_seq;
        const owed = await owedBy(await jsm.jetstream().consumers.get(config.name, info.name));
        const prefix = info.config.filter_subject?.split("*")[0] ?? "";
        const given = messages.filter(({ seq, subject }) => seq <= delivered && subject.startsWith(prefix));
        const acked = given.map(({ seq }) => seq).filter((seq) => !owed.has(seq));
        consumers.push({ config: pick(info.config, CONSUMER_SETTINGS), acked });
      }
      streams.push({ config: pick(config, STREAM_SETTINGS), messages, consumers });
    }
    return streams;
  });
}

export function restoreNats(url: string, streams: StreamDump[]) {
  return withClient(url, async (jsm, nc) => {
    const js = jsm.jetstream();
    for (const { config, messages, consumers } of streams) {
      await jsm.streams.add(config);
      let last = 0;
      for (const { seq, subject, headers: values, body } of messages) {
        // Checkpoints, split letters and the ids of records refer to sequences, so the gaps are kept.
        while (++last < seq) await jsm.streams.deleteMessage(config.name, (await js.publish(`${subject}.gap`)).seq);
        const headers = newHeaders();
        for (const [name, value] of Object.entries(values)) headers.set(name, value);
        // A record's id names a revision, which the renumbered record could reach again and be taken for a duplicate.
        if (config.max_msgs_per_subject === 1) headers.delete("Nats-Msg-Id");
        await js.publish(subject, toBytes(body), { headers });
      }
      for (const { config: settings, acked } of consumers) {
        const consumer = await js.consumers.get(config.name, (await jsm.consumers.add(config.name, settings)).name);
        const taken = [];
        while ((taken.at(-1)?.seq ?? 0) < (acked.at(-1) ?? 0)) {
          const message = await consumer.next();
          if (!message) throw new Error(`${settings.durable_name} acked a message that is not there`);
          taken.push(message);
        }
        for (const message of taken) acked.includes(message.seq) ? await message.ackAck() : message.nak();
      }
    }
    await nc.flush();
  });
}
