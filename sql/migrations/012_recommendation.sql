-- The candidate to launch, and the whole run that days and cost are for.
ALTER TABLE raw.candidates ADD recommended BOOLEAN DEFAULT false;
ALTER TABLE raw.searches ADD budget JSON;
-- Format 1 kept the tokens only as they were typed, as 2T.
UPDATE raw.searches SET budget = json_object(
    'tokens', try_cast(trim(regexp_replace(lower(options ->> 'tokens'), '[_kmbgt]', '', 'g')) AS DOUBLE)
        * 1000 ** strpos('kmgt', replace(right(trim(lower(options ->> 'tokens')), 1), 'b', 'g')),
    'price_per_device_hour', (options ->> 'price')::DOUBLE,
    'goodput', 1.0
)
WHERE (options ->> 'tokens') IS NOT NULL;
