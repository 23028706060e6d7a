import { hash } from "node:crypto";
import type { DedupeClaim, DedupeResult, StandbyClaim } from "../../../port/store.ts";
import { base64, entriesAsJson } from "./outbox-entries.ts";

/** A released migration never changes. */
export function dedupeTable(schema: string): string {
  return `
CREATE TABLE ${schema}.dedupes (
  namespace text,
  name_hash bytea,
  event_id bytea NOT NULL,
  expires_at timestamptz NOT NULL,
  PRIMARY KEY (namespace, name_hash)
);
CREATE INDEX dedupes_expiry ON ${schema}.dedupes (expires_at);

-- Gives a JSON array with, for each claim, the id of the event that was first, or else the ids of the rows that it added
-- to the outbox. Bytes are in base64.
CREATE FUNCTION ${schema}.dedupe_claim(space text, claims jsonb) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $function$
DECLARE
  claim jsonb;
  place bigint;
  hashed bytea;
  first_id bytea;
  answers jsonb[] := array_fill(NULL::jsonb, ARRAY[jsonb_array_length(claims)]);
  added jsonb;
BEGIN
  -- Sorted, so that two calls with names in common cannot deadlock.
  FOR claim, place IN SELECT * FROM jsonb_array_elements(claims) WITH ORDINALITY each_one ORDER BY value->>'hash', 2 LOOP
    hashed := decode(claim->>'hash', 'hex');
    LOOP
      -- A duplicate only reads, and so holds up nobody.
      SELECT event_id INTO first_id FROM ${schema}.dedupes
      WHERE namespace = space AND name_hash = hashed AND expires_at > clock_timestamp();
      EXIT WHEN FOUND;
      INSERT INTO ${schema}.dedupes AS taken (namespace, name_hash, event_id, expires_at)
      VALUES (space, hashed, decode(claim->>'id', 'base64'),
        clock_timestamp() + (claim->>'window')::float8 * interval '1 millisecond')
      ON CONFLICT (namespace, name_hash) DO UPDATE SET event_id = excluded.event_id, expires_at = excluded.expires_at
      WHERE taken.expires_at <= clock_timestamp();
      EXIT WHEN FOUND;
    END LOOP;
    answers[place] := to_jsonb(encode(first_id, 'base64'));
  END LOOP;
  FOR claim, place IN SELECT * FROM jsonb_array_elements(claims) WITH ORDINALITY LOOP
    CONTINUE WHEN answers[place] IS NOT NULL;
    WITH standby AS (
      INSERT INTO ${schema}.outbox (namespace, target, type, key, recipient, token, body, delayed, due_at)
      SELECT space, entry->>'target', entry->>'type', decode(entry->>'key', 'base64'), entry->>'to', entry->>'token',
        decode(entry->>'body', 'base64'), true, clock_timestamp() + (entry->>'delay')::float8 * interval '1 millisecond'
      FROM jsonb_array_elements(claim->'standby') entry RETURNING id
    ) SELECT coalesce(jsonb_agg(id::text), '[]') INTO added FROM standby;
    answers[place] := added;
  END LOOP;
  RETURN to_jsonb(answers)::text;
END $function$;
`;
}

/** The argument of `dedupe_claim`. */
export function claimsAsJson(claims: readonly (DedupeClaim & Partial<StandbyClaim>)[]): string {
  return JSON.stringify(
    claims.map(({ name, id, window, standby }) => ({
      hash: hash("sha256", name),
      id: base64(id),
      window,
      standby: entriesAsJson(standby ? [standby] : []),
    })),
  );
}

export function readClaims(answer: string): DedupeResult[] {
  return (JSON.parse(answer) as (string | string[])[]).map((each) =>
    typeof each === "string" ? { firstId: Buffer.from(each, "base64").toString() } : { rows: each },
  );
}
