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
    answers[place] := to_jsonb(${schema}.outbox_add(space, claim->'standby'));
  END LOOP;
  RETURN to_jsonb(answers)::text;
END $function$;

-- The same, with null for a claim that would have to wait. Each block is a subtransaction, so the claims share one unless
-- that fails. PostgreSQL can report a lock's timeout as a cancelled query.
CREATE FUNCTION ${schema}.dedupe_try(space text, claims jsonb) RETURNS text
LANGUAGE plpgsql SET lock_timeout = '5ms' AS $function$ BEGIN
  RETURN ${schema}.dedupe_claim(space, claims);
EXCEPTION WHEN lock_not_available OR query_canceled THEN
  IF jsonb_array_length(claims) = 1 THEN
    RETURN '[null]';
  END IF;
  RETURN (
    SELECT jsonb_agg(${schema}.dedupe_try(space, jsonb_build_array(claim))::jsonb->0)::text
    FROM jsonb_array_elements(claims) claim
  );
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
  return (JSON.parse(answer) as (string | string[] | null)[]).map((each) => {
    if (each === null) return { isHeld: true };
    return typeof each === "string" ? { firstId: Buffer.from(each, "base64").toString() } : { rows: each };
  });
}
