-- In format 1, "megatron-lm" meant the code from before megatron-core. It now means today's code, so the runs that
-- meant the old code get its new name and keep their price. A core version, or a log with an argument that only
-- core has, shows that a run did not mean it.
UPDATE raw.measured_runs SET framework = 'megatron-legacy'
WHERE regexp_full_match(lower(trim(framework)), 'megatron[-_ ]?lm')
    AND NOT regexp_matches(lower(coalesce(framework_version, '')), '^(core[_ -]?)?[rv]?0\.\d')
    AND (
        NOT list_contains(map_keys(arguments), 'expert_tensor_parallel_size')
        OR arguments['use_legacy_models'] IS NOT DISTINCT FROM 'True'
    );
