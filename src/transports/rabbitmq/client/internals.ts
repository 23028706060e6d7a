/** All that lanebus relies on and amqplib does not promise: private members, and the texts of errors. */
import { Socket } from "node:net";
import type { Channel, ChannelModel, Message } from "amqplib";

// Failures that have no code of their own. From `LOGIN_REFUSED` on they are the broker's words, which amqplib quotes.
export const NO_CHANNEL_LEFT: RegExp = /No channels left/;
export const NACKED: RegExp = /^message nacked$/;
/** amqplib drops the text of this refusal. */
export const VHOST_REFUSED: RegExp = /Expected ConnectionOpenOk/;
export const DIAL_TIMED_OUT: RegExp = /^connect ETIMEDOUT$/;
export const REPLY_TEXT: RegExp = /with message "(.*)"$/s;
export const LOGIN_REFUSED: RegExp = /ACCESS.REFUSED|SASL mechanism/;
export const IN_USE: RegExp = /' in (?:exclusive )?use/;
export const ACK_TIMED_OUT: RegExp = /acknowledgement.*timed out/;
export const SIZE_LIMIT: RegExp = /larger than (?:configured )?max size (\d+)/;
export const CHANNEL_LIMIT: RegExp = /number of channels opened .*maximum allowed/;
export const CONSUMER_LIMIT: RegExp = /maximum \(\d+\) of consumers per channel/;
export const UNACKED_LIMIT: RegExp = /Too many unacked messages/;
export const OTHER_DISCONNECTED_TIMEOUT: RegExp = /inequivalent arg 'x-consumer-disconnected-timeout'/;

interface PrivateConnection {
  readonly heartbeat?: number;
  readonly channelMax?: number;
  readonly stream?: unknown;
  readonly channels: ({ readonly channel: object } | null)[];
  readonly unparsed: { readonly bytes: Buffer };
  recvFrame(): { channel: number; fields?: { headers?: unknown } } | false;
}

function connectionOf({ connection }: Channel | ChannelModel): PrivateConnection {
  return connection as unknown as PrivateConnection;
}

/** What the two ends agreed on. It takes a channel, since a recovering connection does not show it. */
export function tuningOf(channel: Channel): Pick<PrivateConnection, "heartbeat" | "channelMax"> {
  return connectionOf(channel);
}

/** All that amqplib needs of a message to settle it. */
export function tagged(deliveryTag: number): Message {
  return { fields: { deliveryTag } } as Message;
}

/** A quorum queue may deliver after a consumer's cancel is confirmed, which amqplib's own listeners take for a fault. */
export function takeOverConsumers(channel: Channel, deliver: (message: Message) => void, cancel: () => void): void {
  channel.removeAllListeners("delivery").removeAllListeners("cancel").on("delivery", deliver).on("cancel", cancel);
}

/** amqplib writes each message and each ack by itself, and a system call costs more than making either. */
export function coalesceWrites(model: ChannelModel): void {
  const { stream } = connectionOf(model);
  if (!(stream instanceof Socket)) return;
  const write = stream.write.bind(stream);
  const uncork = (): void => stream.uncork();
  stream.write = (chunk: Uint8Array | string): boolean => {
    if (stream.writableCorked === 0) {
      stream.cork();
      process.nextTick(uncork);
    }
    return write(chunk);
  };
}

/** The channels that `keepIntegersExact` was given, and their connections. Others may be the caller's own. */
const exact = new WeakSet<object>();
/** In bytes, by AMQP's type tag. Any other type leads with its size. */
const FIELD_SIZES: Record<string, number> = {
  V: 0,
  t: 1,
  b: 1,
  B: 1,
  s: 2,
  u: 2,
  I: 4,
  i: 4,
  f: 4,
  D: 5,
  d: 8,
  T: 8,
  l: 8,
  L: 8,
};

/** amqplib rounds a 64-bit integer in a header. On this channel, one that would lose digits comes as a string of them. */
export function keepIntegersExact(channel: Channel): void {
  const connection = connectionOf(channel);
  if (exact.add(channel).has(connection)) return;
  exact.add(connection);
  const receive = connection.recvFrame.bind(connection);
  connection.recvFrame = () => {
    const { bytes } = connection.unparsed;
    const frame = receive();
    if (!frame) return frame;
    if (!frame.fields?.headers || !exact.has(connection.channels[frame.channel]?.channel ?? {})) return frame;
    // If the frame was not whole yet, amqplib read on and called this again.
    if (bytes.length > 7 && bytes.length > 7 + bytes.readUInt32BE(3)) restoreIntegers(bytes, frame.fields.headers);
    return frame;
  };
}

function restoreIntegers(frame: Buffer, headers: unknown): void {
  // The flags at byte 19 tell whether a content type and an encoding come before the headers.
  let first = 21;
  for (const flag of [0x80, 0x40]) if (frame.readUInt8(19) & flag) first += 1 + frame.readUInt8(first);
  const containers = [{ start: first, isArray: false, values: headers as Record<string, unknown> | undefined }];
  for (const { start, isArray, values } of containers) {
    for (let at = start + 4, index = 0; at < start + 4 + frame.readUInt32BE(start); index++) {
      const key = isArray ? index : frame.toString("utf8", at + 1, at + 1 + frame.readUInt8(at));
      if (!isArray) at += 1 + frame.readUInt8(at);
      const tag = String.fromCharCode(frame.readUInt8(at++));
      const value = values?.[key] as Record<string, never> | undefined;
      // amqplib wraps a table that has a field named "!".
      if (tag === "A" || tag === "F")
        containers.push({ start: at, isArray: tag === "A", values: value?.["!"] ? value.value : value });
      const digits = (tag === "l" || tag === "L") && String(frame.readBigInt64BE(at));
      if (values && digits && values[key] === Number(digits) && String(value) !== digits) values[key] = digits;
      at += FIELD_SIZES[tag] ?? 4 + frame.readUInt32BE(at);
    }
  }
}
