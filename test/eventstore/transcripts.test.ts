import { readdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import { authorizationOf, exchange } from "./http.ts";
import { ManualClock } from "./stand-in/clock.ts";
import { StandIn } from "./stand-in/server.ts";

interface Message {
  headers: Record<string, string>;
  body?: unknown;
  bodyText?: string;
  bodyBase64?: string;
}

interface Step {
  note: string;
  waitMs?: number;
  elapsedMs?: number;
  background?: boolean;
  pathFrom?: { step: number; header?: string; entry?: number; relation?: string; suffix?: string };
  request: Message & { method: string; path: string };
  response: Message & { status: number; statusText: string };
}

type Answer = Awaited<ReturnType<typeof exchange>>;

const FIXTURES = new URL("fixtures/", import.meta.url);
const COMPARED_HEADERS = ["location", "content-type", "etag", "cache-control", "www-authenticate", "es-currentversion"];
const UNSTABLE_KEYS = ["correlationId", "averageItemsPerSecond", "countSinceLastMeasurement", "msgTypeId"];

function stable(value: unknown) {
  const text = JSON.stringify(value, (key, each) => {
    if (UNSTABLE_KEYS.includes(key)) return "unstable";
    if (key === "updated") return each.startsWith("0001") ? each : "time";
    if (key === "linkMetaData") return each.replace(/"added": "[^"]*"/, "time");
    return key.toLowerCase() === "etag" ? each.replace(/;-?\d+/, "") : each;
  });
  return JSON.parse(text.replace(/\b(?!000000)[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}/g, "made-by-the-server"));
}

function load(file: string, url: string): Step[] {
  const { origin, port } = new URL(url);
  const text = readFileSync(new URL(file, FIXTURES), "utf8")
    .replace(/\{\{([^{}*]+)\*(\d+)\}\}/g, (_, piece: string, times: string) => piece.repeat(Number(times)))
    .replaceAll("{base}", origin)
    .replaceAll("{port}", port)
    .replaceAll("{admin}", authorizationOf(url));
  return JSON.parse(text).steps;
}

function pathOf({ request, pathFrom }: Step, answers: Answer[]) {
  if (!pathFrom) return request.path;
  const { headers, body } = answers[pathFrom.step] as Answer;
  if (pathFrom.header) return new URL(headers[pathFrom.header] as string).pathname;
  const { links } = JSON.parse(body.toString()).entries[pathFrom.entry as number];
  const { uri } = links.find(({ relation }: { relation: string }) => relation === pathFrom.relation);
  return new URL(uri).pathname + pathFrom.suffix;
}

function bodyOf({ body, bodyText, bodyBase64 }: Message) {
  if (bodyBase64 !== undefined) return Buffer.from(bodyBase64, "base64");
  return body === undefined ? bodyText : JSON.stringify(body);
}

/** Puts an answer in the form of the recorded one. */
function asRecorded({ status, statusText, headers, body }: Answer, recorded: Message) {
  const shown = Object.fromEntries(Object.entries(headers).filter(([name]) => COMPARED_HEADERS.includes(name)));
  const form = { status, statusText, headers: shown };
  if (body.length === 0) {
    // The server gives an empty answer a type, which the recordings lack.
    delete shown["content-type"];
    return form;
  }
  if ("bodyBase64" in recorded) return { ...form, bodyBase64: body.toString("base64") };
  return "body" in recorded ? { ...form, body: JSON.parse(body.toString()) } : { ...form, bodyText: body.toString() };
}

async function replay(file: string) {
  const clock = new ManualClock();
  await using standIn = process.env.EVENT_STORE_URL ? undefined : await StandIn.launch({ clock });
  const url = standIn?.url ?? (process.env.EVENT_STORE_URL as string);
  const now = () => (standIn ? clock.now() : Date.now());
  const answers: Answer[] = [];
  const checks: Promise<void>[] = [];
  for (const [index, step] of load(file, url).entries()) {
    if (standIn) clock.advance(step.waitMs ?? 0);
    else await sleep(step.waitMs ?? 0);
    const sentAt = now();
    const { method, headers } = step.request;
    const answered = exchange(url, { method, headers, path: pathOf(step, answers), body: bodyOf(step.request) });
    const check = answered.then((answer) => {
      const where = `step ${index}: ${step.note}`;
      answers[index] = answer;
      expect.soft(stable(asRecorded(answer, step.response)), where).toEqual(stable(step.response));
      // A fast answer may have been slow in the recording only for its size.
      const waits = step.background || (step.elapsedMs ?? 0) > 1000;
      if (waits || standIn) expect.soft(Math.abs(now() - sentAt - (step.elapsedMs ?? 0)), where).toBeLessThan(1500);
    });
    checks.push(check);
    while (standIn && !answers[index] && !(step.background && standIn.held > 0)) {
      if (standIn.held > 0) clock.advance(100);
      await Promise.race([check, sleep(1)]);
    }
    if (!step.background) await Promise.all(checks.splice(0));
  }
}

describe("the server answers as Event Store 5.0.11 did", () => {
  const files = readdirSync(FIXTURES).filter((file) => file.endsWith(".json"));
  it.each(files)("%s", replay);
});
